"""Making passes: one fold and one fixed merge tree, as one Dask graph."""
