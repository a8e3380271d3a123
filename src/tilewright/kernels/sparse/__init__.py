"""The sorts that transpose a sparse tensor."""
