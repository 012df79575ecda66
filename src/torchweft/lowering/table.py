"""Every lowering rule, by operator."""

from types import MappingProxyType

import torch

from torchweft.lowering import (
    attention,
    convolution,
    factories,
    indexing,
    matmul,
    norms,
    pointwise,
    pooling,
    reductions,
    sampling,
    sorting,
    views,
)

_FAMILIES = (
    attention,
    convolution,
    pooling,
    factories,
    indexing,
    matmul,
    norms,
    pointwise,
    reductions,
    sampling,
    sorting,
    views,
)
LOWERINGS = MappingProxyType({op: rule for f in _FAMILIES for op, rule in f.RULES.items()})

_FOR_LIBRARIES = "_fft_c2c _fft_c2r _fft_r2c view_as_complex view_as_real view_as_real_copy"
LIBRARY_CALLS = frozenset(getattr(torch.ops.aten, name).default for name in _FOR_LIBRARIES.split())
"""Left to PyTorch by choice: Fourier transforms, and the views that pass them complex numbers."""
