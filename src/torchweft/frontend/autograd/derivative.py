"""The derivative of a traced function, as one more function to trace.

It runs the function again, with the same random numbers and no effects, and differentiates that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchweft.compat import private
from torchweft.core import graph as aten_graph
from torchweft.core.devices import Autocasts
from torchweft.frontend.autograd.joint import Argument, Function, JointTrace
from torchweft.frontend.tracing import subclasses
from torchweft.frontend.tracing.tracer import Tracer


@dataclass(frozen=True)
class Retraceable:
    """A function, and the modes that it first ran under."""

    function: Function
    is_grad_enabled: bool
    autocasts: Autocasts

    @classmethod
    def here(cls, function: Function) -> Retraceable:
        return cls(function, torch.is_grad_enabled(), Autocasts.now())

    def derivative(self, joint: JointTrace, places: Sequence[int], creates_graph: bool) -> Function:
        """It takes the arguments, the results of effects, and then a tangent for each place."""
        written = {*joint.written_inside, *(write.position for write in joint.written_outside)}

        def differentiate(tracer: Tracer, args: Sequence[Any]) -> Sequence[Any]:
            count = len(args) - len(places) - joint.remembered
            remembered, tangents = args[count : -len(places)], args[-len(places) :]
            with torch.enable_grad():
                inputs = [x.clone() if n in written else x for n, x in enumerate(args[:count])]
            with (
                torch.set_grad_enabled(self.is_grad_enabled),
                tracer.recorder.effects.reusing(remembered),
                self.autocasts.again(),
            ):
                outputs = self.function(tracer, inputs)
            results = [
                joint.results[joint.differentiable[k]].among(inputs, outputs) for k in places
            ]
            sources = [args[n] for n in joint.differentiated]
            return torch.autograd.grad(
                results, sources, tangents, create_graph=creates_graph, allow_unused=True
            )

        return differentiate


class ArgumentKey:
    """Arguments, which compare by what a trace of them would depend on."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.arguments = list(args)
        self._key = [self._describe(arg) for arg in args]

    @staticmethod
    def _describe(arg: Any) -> Any:
        if not isinstance(arg, Tensor):
            return arg
        kinds = [aten_graph.TensorType.of(part) for part in subclasses.parts(arg)]
        return subclasses.Structure.of(arg), kinds, arg.requires_grad

    def __hash__(self) -> int:
        return len(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ArgumentKey) and self._key == other._key

    def release(self, fake_mode: Any) -> list[Argument]:
        """The arguments to trace with. A cache that holds the key then holds no tensor."""
        args, self.arguments = self.arguments, []
        return [
            Argument(
                private.maybe_to_fake_obj(fake_mode, x) if isinstance(x, torch.ScriptObject) else x,
                getattr(x, "requires_grad", False),
            )
            for x in args
        ]
