"""The nests of a region are those of its body, with other buffers and other origins."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from torchweft.ir import expr as ex
from torchweft.ir.buffer import Buffer
from torchweft.ir.loops import Extern, Nest, Program, View
from torchweft.ir.stages import Origin, Region
from torchweft.schedule.emitter import Emitter


def layouts_of(operands: Sequence[View]) -> Hashable:
    """All that scheduling can tell of them, down to which of them share a buffer."""
    numbers: dict[Buffer, int] = {}
    return tuple(
        (
            numbers.setdefault(view.buffer, len(numbers)),
            (view.buffer.size, view.buffer.has_overlapping_layout, view.strides, view.offset),
        )
        for view in operands
    )


def instantiate(out: Emitter, region: Region, model: Program, operands: Sequence[View]) -> None:
    """`model` is the region's body, scheduled for operands with the layouts of these."""
    renaming = _Renaming(out, region)
    for theirs, ours in zip(model.inputs, operands, strict=True):
        renaming.buffers[theirs.buffer] = ours.buffer
    for step in model.steps:
        if isinstance(step, Extern):
            out.steps.append(renaming.call(step))
        elif not (step.only_packs and renaming.is_packed_already(step)):
            out.steps.append(renaming.nest(step))
    out.views.update(zip(region.results, map(renaming.view, model.outputs), strict=True))
    out.probes.append(
        lambda: {region.nodes[node]: renaming.view(view) for node, view in model.probes().items()}
    )


class _Renaming:
    def __init__(self, out: Emitter, region: Region) -> None:
        self._out, self._region = out, region
        self.buffers: dict[Buffer, Buffer] = {}
        self._rewrite = ex.Rewriter(rule=self._load)

    def nest(self, nest: Nest) -> Nest:
        return nest.rewritten(self._rewrite, origins=tuple(map(self._origin, nest.origins)))

    def call(self, step: Extern) -> Extern:
        operands, results = (tuple(map(self.view, x)) for x in (step.operands, step.results))
        return Extern(replace(step.call, origin=self._origin(step.call.origin)), operands, results)

    def view(self, view: View) -> View:
        return View(self._buffer(view.buffer), view.shape, view.strides, view.offset)

    def is_packed_already(self, nest: Nest) -> bool:
        """Regions that share a weight share its packed copy too."""
        (target,), key = nest.written, (nest, *(self._buffer(at.buffer) for at in nest.loads))
        is_known = key in self._out.packed
        self.buffers[target] = self._out.packed.setdefault(key, self._buffer(target))
        return is_known

    def _origin(self, origin: Origin) -> Origin:
        node = self._region.nodes[origin.node]
        return Origin(origin.operator, node.meta.get("line", "?"), node)

    def _load(self, expr: Any) -> ex.Expr:
        if type(expr) is not ex.Load:
            return expr
        return ex.load(self._buffer(expr.buffer), expr.indices[0])

    def _buffer(self, buffer: Buffer) -> Buffer:
        if buffer not in self.buffers:
            own = replace(buffer, name=f"{self._region.name}_{buffer.name}")
            if (source := buffer.host_source) is not None:
                own = self._out.shared(
                    replace(own, host_source=self._region.keys.get(source, source))
                )
            self.buffers[buffer] = own
        return self.buffers[buffer]
