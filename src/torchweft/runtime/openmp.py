"""The OpenMP runtime that PyTorch uses. Kernels run on its threads, and link no other."""

from __future__ import annotations

import ctypes
import functools
import sys

from torchweft.compat.private import TORCH_LIBRARY


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


@functools.cache
def entry_points() -> tuple[int, int]:
    """`GOMP_parallel` and `omp_get_thread_num`, or null where kernels must run on one thread.

    They are found as the linker finds them for PyTorch: on Linux, a runtime that was preloaded,
    such as Intel's, comes before the one that PyTorch was built with.
    """
    for path in (None, TORCH_LIBRARY) if sys.platform == "linux" else (TORCH_LIBRARY,):
        scope = ctypes.CDLL(path)
        if hasattr(scope, "GOMP_parallel") and hasattr(scope, "omp_get_thread_num"):
            return address_of(scope.GOMP_parallel), address_of(scope.omp_get_thread_num)
    return 0, 0
