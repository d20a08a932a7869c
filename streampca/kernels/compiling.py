"""How kernels are compiled. Importing numba takes half a second, so only large jobs come here."""

from numba import njit

kernel = njit(nogil=True, cache=True, error_model="numpy")
# These are cached as part of the kernels that call them.
allocating = njit(nogil=True, error_model="numpy")
inner = njit(nogil=True, error_model="numpy", _nrt=False)  # no atomic reference counts
inlined = njit(nogil=True, error_model="numpy", _nrt=False, forceinline=True)
