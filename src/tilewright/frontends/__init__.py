"""Translations from other formats to the graph."""
