"""From bytes to boxes of numbers: Zarr, HDF5, flat files and memory, local or remote."""
