"""The register tile, the packing of its weights, and the matrix products that are built on it."""
