"""Reading a command's inputs from files, and writing its outputs."""
