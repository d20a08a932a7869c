"""The modules that import numba, which takes half a second. Only large jobs load them."""
