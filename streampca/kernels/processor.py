"""What the compiled kernels need to know of the processor, found without importing numba."""

import os
from functools import cache


@cache
def vector_bytes() -> int:
    """The width of the registers that our tiles run in: AVX-512, AVX2, or 0 for neither."""
    import llvmlite.binding

    # These variables, if they are set, are what numba compiles for.
    generic = os.environ.get("NUMBA_CPU_NAME", "").lower() == "generic"
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if generic else None)
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    present = set(features.split(","))
    return 64 if "+avx512f" in present else 32 if {"+avx2", "+fma"} <= present else 0


@cache
def has_spare_adders() -> bool:
    """Whether vector additions run beside multiply-adds, at full rate, on units of their own."""
    import llvmlite.binding

    return vector_bytes() == 64 and llvmlite.binding.get_host_cpu_name() == "znver5"
