"""Follows a schedule on shapes alone, to find every template that some sizes of its inputs can need."""
