"""HDF5: datasets to read, and the sealed files that models and checkpoints are kept in."""
