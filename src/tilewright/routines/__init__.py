"""Turns work on whole arrays into kernel calls: it picks each kernel's variant and deals its work out as tasks."""
