"""Ops that read an image between or around its pixels."""
