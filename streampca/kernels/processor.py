"""What the compiled kernels need to know of the processor, found without importing numba."""

import os
from functools import cache


@cache
def vector_bytes() -> int:
    """The width of the registers that our tiles run in: AVX-512, AVX2, or 0 for neither."""
    import llvmlite.binding

    # numba compiles for this variable's features if it is set.
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    present = set(features.split(","))
    return 64 if "+avx512f" in present else 32 if {"+avx2", "+fma"} <= present else 0


@cache
def has_spare_adders() -> bool:
    """Whether vector additions run beside multiply-adds, at full rate, on units of their own."""
    import llvmlite.binding

    return vector_bytes() == 64 and llvmlite.binding.get_host_cpu_name() == "znver5"
