"""Running a model on every file of a folder."""
