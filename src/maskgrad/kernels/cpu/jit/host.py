"""What the kernels need to know about the processor that Numba compiles for."""

import functools
import platform
from typing import NamedTuple

import numba
import torch
from numba.core.codegen import get_host_cpu_features


class Host(NamedTuple):
    """A processor's registers and cache."""

    lanes: int  # Floats in a vector register.
    registers: int
    cache_bytes: int  # Of one core's level 2 cache.
    blas_lanes: int  # Floats in the registers that torch's dense product uses.


def target_features() -> str:
    """LLVM's feature list, such as `+avx2,-avx512f`; `NUMBA_CPU_FEATURES` overrides it."""
    chosen = numba.config.CPU_FEATURES
    return get_host_cpu_features() if chosen is None else chosen


@functools.cache
def host() -> Host:
    """The processor that Numba compiles for."""
    features = target_features().split(",")
    # Older releases of torch do not report on the processor.
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    if "+avx512f" in features:
        lanes, registers = 16, 32
    elif "+avx" in features or "+avx2" in features:
        lanes, registers = 8, 16
    else:
        lanes, registers = 4, 16 if platform.machine().lower() in ("x86_64", "amd64") else 32
    # Some systems report no size, and others that of a cache which several cores share.
    cache_bytes = min(capabilities.get("l2_cache_size") or 512 << 10, 2 << 20)
    # MKL's dense product leaves AVX-512 unused on AMD's processors.
    is_mkl_on_amd = torch.backends.mkl.is_available() and "+sse4a" in features
    return Host(lanes, registers, cache_bytes, min(lanes, 8) if is_mkl_on_amd else lanes)
