"""What the compiled kernels need to know of the processor, found without importing numba."""

import os
from functools import cache


@cache
def _features() -> set[str]:
    import llvmlite.binding

    # These variables, if they are set, are what numba compiles for.
    generic = os.environ.get("NUMBA_CPU_NAME", "").lower() == "generic"
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if generic else None)
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    return set(features.split(","))


@cache
def vector_bytes() -> int:
    """The width of the registers that our tiles run in: AVX-512, AVX2, or 0 for neither."""
    return 64 if "+avx512bw" in _features() else 32 if {"+avx2", "+fma"} <= _features() else 0


def has_vnni() -> bool:
    """Whether one instruction multiplies 16-bit integers and adds them to running sums."""
    return ("+avx512vnni" if vector_bytes() == 64 else "+avxvnni") in _features()
