"""A compiled backward, called with the tangents that autograd gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph

from torchweft.core import graph as aten_graph
from torchweft.core.graph import with_strides
from torchweft.core.symbolic import Values, evaluator
from torchweft.frontend.autograd.joint import JointTrace
from torchweft.frontend.tracing import subclasses


class Backward:
    """The backward for one set of tangents."""

    def __init__(self, graph: Graph, joint: JointTrace, compile: Callable[[Graph], Any]) -> None:
        gradients = aten_graph.outputs(graph)
        self._is_present = [gradient is not None for gradient in gradients]
        graph.output_node().args = ([gradient for gradient in gradients if gradient is not None],)
        tangents = [node for node in aten_graph.placeholders(graph) if "backward" in node.meta]
        self._strides = evaluator([node.meta["type"].strides for node in tangents])
        self._joint, self._run = joint, compile(graph)

    def __call__(
        self,
        saved: list[Tensor],
        tangents: Sequence[Tensor],
        values: Values,
        activations: Tensor | None,
    ) -> list[Tensor | None]:
        joint = self._joint
        if joint.has_subclasses:
            tangents = [part for tangent in tangents for part in subclasses.parts(tangent)]
        outputs = iter(
            self._run(
                [*saved, *map(with_strides, tangents, self._strides(values))],
                dict(values),
                activations,
            )[0]
        )
        plain = iter([next(outputs) if is_present else None for is_present in self._is_present])
        if not joint.has_subclasses:
            return [next(plain) if assemble else None for assemble in joint.gradient_assemblers]
        gradients = []
        for assemble in joint.gradient_assemblers:
            parts = [next(plain) for _ in range(assemble.count if assemble else 0)]
            is_whole = assemble and all(part is not None for part in parts)
            gradients.append(assemble(iter(parts), values) if assemble and is_whole else None)
        return gradients
