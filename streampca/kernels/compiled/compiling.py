"""How kernels are compiled. Importing numba takes half a second, so only large jobs come here."""

from collections.abc import Callable

from numba import njit


def kernel(function: Callable, **options: object) -> Callable:
    try:
        return njit(nogil=True, cache=True, error_model="numpy", **options)(function)
    except RuntimeError:  # numba found no folder that it can write to
        return njit(nogil=True, error_model="numpy", **options)(function)


# These are cached as part of the kernels that call them.
allocating = njit(nogil=True, error_model="numpy")
inner = njit(nogil=True, error_model="numpy", _nrt=False)  # no atomic reference counts
inlined = njit(nogil=True, error_model="numpy", _nrt=False, forceinline=True)
