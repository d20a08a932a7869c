"""Reading and writing. Storage (Zarr, HDF5, flat files, memory) is apart from convention."""
