"""Every lowering rule, by operator."""

from types import MappingProxyType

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
    views,
)
LOWERINGS = MappingProxyType({op: rule for f in _FAMILIES for op, rule in f.RULES.items()})
