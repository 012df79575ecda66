"""Traces a function and its backward into one graph, and says how to call what is made of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchweft.compat import private
from torchweft.compat.attributes import version_of
from torchweft.core import graph as aten_graph
from torchweft.core.errors import Untraceable
from torchweft.core.interrupts import PostponedInterrupts
from torchweft.core.symbolic import SYMBOLIC_TYPES, frozen
from torchweft.frontend.autograd.boundary import Boundary, Result, Take, Written, plain_results
from torchweft.frontend.tracing import shape_functions, subclasses
from torchweft.frontend.tracing.aliasing import Storage, geometry
from torchweft.frontend.tracing.subclasses import Assembler
from torchweft.frontend.tracing.symbols import require_bound
from torchweft.frontend.tracing.tracer import Tracer

Function = Callable[[Tracer, Sequence[Any]], Sequence[Any]]
"""Runs a program on the tracer's fake inputs."""
Binder = Callable[[Sequence[Any]], Any]
"""Reads the value of a symbol from the flattened arguments."""


@dataclass(frozen=True)
class Argument:
    """`example` has the type of the argument, symbolic sizes included."""

    example: Any
    requires_grad: bool = False
    is_leaf: bool = True
    number: Any = None
    """Set for a tensor that stands for this symbolic number."""


@dataclass(frozen=True)
class Component:
    """Results whose graphs eager could differentiate and free without touching the others'."""

    results: int
    """A bit for each, in the order of `JointTrace.differentiable`."""
    arguments: frozenset[int]
    """Those that their gradients reach."""


@dataclass(frozen=True)
class JointTrace:
    """The graph takes the plain tensors of the arguments, `constants`, then tangents.

    It returns `output_count` tensors, of which the last `remembered` are the results of effects,
    and then the gradient of each plain tensor of the arguments that are `differentiated`.
    """

    graph: Graph
    output_count: int
    remembered: int
    constants: list[Tensor]
    graph_arguments: list[int]
    """The positions, among the flattened arguments, of those that the graph takes."""
    binders: dict[str, Binder]
    has_subclasses: bool
    draws: bool
    generator: str
    """The device whose generator gives the seed."""
    results: list[Result]
    result_parts: list[Take]
    result_assemblers: list[Assembler]
    differentiable: list[int]
    """The results that take a tangent."""
    components: list[Component]
    tangent_structures: list[subclasses.Structure]
    differentiated: list[int]
    gradient_assemblers: list[Assembler | None]
    outputs: list[Take]
    written_outside: list[Written]
    written_inside: dict[int, bool]
    """The arguments that the graph writes to, and whether that shows in their version."""
    overwritten: set[int]
    """The inputs of the graph that either kind of write changes."""
    leaves_grad_enabled: bool | None


@dataclass(frozen=True)
class InputState:
    """An input, as it was before the function ran."""

    storages: list[Storage]
    version: int
    edge: Any
    grad_fn: Any

    @classmethod
    def of(cls, tensor: Tensor, tracer: Tracer) -> InputState:
        storages = [*map(tracer.recorder.storages.of, subclasses.parts(tensor))]
        with torch.inference_mode(False), torch.enable_grad():
            edge = torch.autograd.graph.get_gradient_edge(tensor) if tensor.requires_grad else None
        return cls(storages, version_of(tensor), edge, tensor.grad_fn)

    def check(self, tensor: Tensor, tracer: Tracer) -> None:
        for part, storage in zip(subclasses.parts(tensor), self.storages, strict=True):
            if (
                tracer.recorder.storages.find(part) is not storage
                or geometry(part) != storage.geometry
            ):
                raise Untraceable("the shape, the strides or the storage of an input is changed")
            if storage.is_written and 0 in (
                frozen(s) for n, s in zip(part.shape, part.stride(), strict=True) if frozen(n) != 1
            ):
                raise Untraceable("an expanded input is written to")
        if tensor.requires_grad != (self.edge is not None) and not self.is_written:
            raise Untraceable("requires_grad of an input is changed")
        if self.edge and tensor.is_leaf and InputState.of(tensor, tracer).edge != self.edge:
            raise Untraceable("a leaf that needs a gradient is given to set_")

    @property
    def is_written(self) -> bool:
        return any(storage.is_written for storage in self.storages)


def _stand_in(tracer: Tracer, argument: Argument) -> Any:
    example = argument.example
    if isinstance(example, Tensor):
        fake: Any = tracer.stand_in(example, "input", argument.requires_grad, argument.is_leaf)
        if isinstance(argument.number, torch.SymFloat):
            fake.item_memo = argument.number  # What `item` gives, in a Function's graphs too.
        return fake
    if isinstance(example, private.FakeScriptObject):
        tracer.recorder.add_input(example)
    return example


def _bound(position: int, method: str | None, dims: tuple[int, ...], flat: Sequence[Any]) -> Any:
    return getattr(flat[position], method)(*dims) if method else flat[position]


def _binders(flat: Sequence[Any], arguments: Sequence[Argument]) -> dict[str, Binder]:
    found: list[tuple[Any, ...]] = []
    numbers = [a.number for a in arguments for _ in subclasses.parts(a.example)]
    for n, value in enumerate(flat):
        if isinstance(value, Tensor):
            found += [(s, n, "stride", (d,)) for d, s in enumerate(value.stride())]
            found += [(s, n, "size", (d,)) for d, s in enumerate(value.shape)]
            found.append((numbers[n], n, "item", ()))
    found += [(x, n, None, ()) for n, x in enumerate(flat) if isinstance(x, SYMBOLIC_TYPES)]
    symbols = ((frozen(number), place) for number, *place in found)
    return {s.name: partial(_bound, *place) for s, place in symbols if isinstance(s, sympy.Symbol)}


def _autocast_state() -> list[Any]:
    return [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")]


def _run(
    function: Function, tracer: Tracer, inputs: Sequence[Any]
) -> tuple[list[Any], bool | None]:
    """The outputs, and the grad mode that the function leaves if it changes it."""
    was_enabled, autocast = torch.is_grad_enabled(), _autocast_state()
    with torch.set_grad_enabled(was_enabled), tracer.recording():
        outputs = list(function(tracer, inputs))
        is_enabled = torch.is_grad_enabled()
    assert _autocast_state() == autocast, "Dynamo closes an autocast block before it ends a graph"
    return outputs, (None if is_enabled == was_enabled else is_enabled)


def _components(reach: dict[Any, int], count: int, edges: dict[int, Any]) -> list[Component]:
    """Two results belong together if the backward of one frees something that the other needs."""
    several = (node for node, bits in reach.items() if bits & (bits - 1))
    groups = [1 << n for n in range(count)]
    for shared in {reach[node] for node in several if private.saves_tensors(node)}:
        joined = sum(group for group in groups if group & shared)
        groups = [joined, *(group for group in groups if not group & shared)]
    return [
        Component(group, frozenset(n for n, x in edges.items() if reach.get(x.node, 0) & group))
        for group in groups
    ]


@PostponedInterrupts()
def trace_joint(function: Function, arguments: Sequence[Argument], tracer: Tracer) -> JointTrace:
    recorder, storages = tracer.recorder, tracer.recorder.storages
    inputs = [_stand_in(tracer, argument) for argument in arguments]
    flat = [part for value in inputs for part in subclasses.parts(value)]
    flat_storages = [storages.of(x) if isinstance(x, Tensor) else None for x in flat]
    before = {n: InputState.of(x, tracer) for n, x in enumerate(inputs) if isinstance(x, Tensor)}
    outputs, grad_mode = _run(function, tracer, inputs)
    for n, old in before.items():
        old.check(inputs[n], tracer)
    if any(isinstance(x, Tensor) and id(x) in recorder.lifted for x in outputs):
        raise Untraceable("an output is a constant")

    boundary = Boundary(inputs, outputs, storages)
    written = {n: old for n, old in before.items() if old.is_written}
    changes_history = {
        n for n, old in written.items() if inputs[n].grad_fn not in (old.grad_fn, None)
    }
    is_training = bool(changes_history) or any(x.requires_grad for x in boundary.tensors)
    written_outside, written_inside = [], {}
    for n, old in written.items():
        bumps = version_of(inputs[n]) != old.version
        if is_training and inputs[n].requires_grad:
            result = boundary.add(inputs[n], Result(True, n))
            written_outside.append(Written(n, result, n in changes_history, bumps))
            continue
        written_inside[n] = bumps
        for storage in old.storages:
            if storage.is_written:
                recorder.emit(aten_graph.write_back, (storage.source, storage.root), None)
    output_nodes, result_parts = plain_results(
        boundary.tensors, written_outside, flat_storages, storages
    )
    hidden = {write.result for write in written_outside if not write.is_differentiated}
    differentiable = [
        n for n, x in enumerate(boundary.tensors) if x.requires_grad and n not in hidden
    ]
    differentiated = [n for n, old in before.items() if old.edge] if differentiable else []
    if differentiable and not differentiated:
        raise Untraceable("an output needs a gradient, but no input does")

    remembered: list[Node] = []
    tangents: Sequence[Tensor] = []
    gradients: Sequence[Tensor | None] = []
    if differentiable:
        remembered = [
            recorder.emit(torch.ops.aten.clone.default, [x], x.meta["type"])
            for x in recorder.effects.results
        ]
        roots = [storage and storage.root for storage in flat_storages]
        edges = [before[n].edge for n in differentiated]
        with shape_functions.failures_as_untraceable():
            tangents, gradients = tracer.backward(
                [boundary.tensors[n] for n in differentiable], edges
            )
        if roots != [storage and storage.root for storage in flat_storages]:
            raise Untraceable("the backward writes to an input")
    if any(
        real.requires_grad or storages.of(fake).is_written
        for real, fake in recorder.lifted.values()
    ):
        raise Untraceable("a tensor that is not an input is trained or written to")
    gradient_nodes = [
        storages.read(part) for g in gradients if g is not None for part in subclasses.parts(g)
    ]

    binders = _binders(flat, arguments)
    known = {*binders, *tracer.given_symbols()}
    is_taken = [isinstance(x, Tensor | private.FakeScriptObject) for x in flat]
    graph_arguments = [n for n in range(len(flat)) if is_taken[n]]
    graph = tracer.finish([*output_nodes, *remembered, *gradient_nodes], known)
    require_bound(graph, outputs, known)
    return JointTrace(
        graph=graph,
        output_count=len(output_nodes) + len(remembered),
        remembered=len(remembered),
        constants=[real for real, _ in recorder.lifted.values()],
        graph_arguments=graph_arguments,
        binders=binders,
        has_subclasses=any(
            subclasses.parts(x)[0] is not x for x in (*inputs, *boundary.tensors, *gradients)
        ),
        draws=bool(recorder.draws > 0),
        generator=aten_graph.drawing_device(graph),
        results=boundary.results,
        result_parts=result_parts,
        result_assemblers=[*map(Assembler.of, boundary.tensors)],
        differentiable=differentiable,
        components=_components(
            tracer.reach or {}, len(differentiable), {n: before[n].edge for n in differentiated}
        ),
        tangent_structures=[*map(subclasses.Structure.of, tangents)],
        differentiated=differentiated,
        gradient_assemblers=[None if g is None else Assembler.of(g) for g in gradients],
        outputs=boundary.takes,
        written_outside=written_outside,
        written_inside=written_inside,
        overwritten={
            k for k, n in enumerate(graph_arguments) if (s := flat_storages[n]) and s.is_written
        },
        leaves_grad_enabled=grad_mode,
    )
