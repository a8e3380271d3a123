"""The native walker of a schedule: it chooses templates, fills in sizes, and follows branches and loops."""
