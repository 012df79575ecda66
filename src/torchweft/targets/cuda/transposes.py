"""Cuts a kernel that transposes into square patches, so that both its sides move whole lines."""

from __future__ import annotations

from dataclasses import replace

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir.loops import Kernel, Nest
from torchweft.ir.simplify import simplified

PATCH = 32


def in_patches(kernel: Kernel) -> Kernel | None:
    """The same kernel with a patch for each row, if it is one map and its sides divide evenly."""
    nest, *others = kernel.nests
    if others or not nest.is_map or (across := _loop_of_loads(nest)) is None:
        return None
    cut = (across, len(nest.extents) - 1)
    if not all(isinstance(n := nest.extents[loop], int) and n % PATCH == 0 for loop in cut):
        return None
    patches = [ix.floordiv(n, PATCH) if loop in cut else n for loop, n in enumerate(nest.extents)]
    extents = (*patches, PATCH, PATCH)
    old = dict(enumerate(ix.axes(patches)))
    for loop, inner in zip(cut, ix.axes(extents)[-2:], strict=True):
        old[loop] = old[loop] * PATCH + inner
    nest = nest.rewritten(ex.Rewriter(old, simplified), extents=extents)
    return replace(kernel, nests=(nest,), rows=ix.product(patches))


def _loop_of_loads(nest: Nest) -> int | None:
    """An outer loop that walks along a load's memory, while the innermost one strides over it."""
    for load in nest.loads:
        axes = (ix.Axis(n, extent) for n, extent in enumerate(nest.extents))
        steps = [ix.coefficient(load.indices[0], axis) for axis in axes]
        if 1 in steps[:-1] and steps[-1] not in (0, 1):
            return steps.index(1)
    return None
