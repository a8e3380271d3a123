"""Runs a fully convolutional model over a Dask array of any size, tile by tile. It needs the extra `dask`."""

from tilewright.dask.tiles import map_tiles

__all__ = ["map_tiles"]
