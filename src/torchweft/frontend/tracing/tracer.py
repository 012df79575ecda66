"""One run of a function on fake tensors, and of its backward, under the recorder."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.node import map_aggregate

from torchweft.compat import private
from torchweft.compat.attributes import sequence_number_of
from torchweft.core import graph as aten_graph
from torchweft.core.errors import Untraceable
from torchweft.core.graph import TensorType, leaves_of
from torchweft.core.interrupts import allow_interrupt
from torchweft.core.options import Options
from torchweft.core.symbolic import frozen
from torchweft.frontend.tracing import loops, subclasses
from torchweft.frontend.tracing.composites import EagerComposites
from torchweft.frontend.tracing.recorder import Recorder
from torchweft.frontend.tracing.steps import Scan

_CANNOT_BE_FAKED = (
    private.DataDependentOutputException,
    private.DynamicOutputShapeException,
    private.UnsupportedFakeTensorException,
    private.UnsupportedOperatorException,
    private.GuardOnDataDependentSymNode,
)
_NEEDS_VALUES = (
    "Python code or an operator needs the value of a tensor. Choose with torch.where instead of "
    "`if`, or return the tensor and use it outside"
)


class _Fresh(torch.autograd.Function):
    """Makes a tensor that needs a gradient and, not being a leaf, may be written to."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        return make()


class Tracer:
    """Whoever runs the program keeps `line` current, and marks checkpointed regions."""

    def __init__(
        self, fake_mode: Any, options: Options, recorder: Callable[..., Recorder] = Recorder
    ) -> None:
        self.recorder = recorder(fake_mode, options, self)
        self.scan: Scan = partial(loops.scan, self)
        self.line = "?"
        self.given_symbols: Callable[[], set[str]] = set
        """Names those whose values the caller will give, though no argument has them."""
        self.reach: dict[Any, int] | None = None
        """During the backward: for each autograd node, a bit for each output that leads to it."""
        self.checkpoints = itertools.count()
        self._inner: Tracer | None = None
        self._checkpoint: int | None = None
        self._ambient_node = private.current_autograd_node()
        self._sequence: list[int] = []
        self._lines: list[str] = []
        self._next_node = private.next_autograd_sequence_number()

    def tags(self) -> dict[str, Any]:
        tags: dict[str, Any] = {"line": self.line}
        node: Any = private.current_autograd_node()
        node = None if node is self._ambient_node else node
        if node is not None and self._lines:
            made_at = bisect.bisect_right(self._sequence, sequence_number_of(node)) - 1
            tags["line"] = self._lines[made_at]
        if self.reach is not None:
            tags["backward"] = self.reach.get(node, -1)
        elif node is not None:
            tags["in_autograd"] = True
        elif self._checkpoint is not None:
            tags["checkpoint"] = self._checkpoint
        return tags

    def move_to(self, line: str, already_made: int = 0) -> None:
        """Autograd nodes made from now on belong to `line`, and so does their backward."""
        if self._inner:
            self._inner.move_to(line)
        if self._inner or line == self.line:
            return
        allow_interrupt()
        self.line = line
        self._sequence.append(private.next_autograd_sequence_number() - already_made)
        self._lines.append(line)

    def dispatch_at(self, line: str) -> None:
        """As `move_to`, from inside an operator: if it has an autograd node, that is made."""
        before, self._next_node = self._next_node, private.next_autograd_sequence_number()
        self.move_to(line, already_made=self._next_node > before)

    @contextlib.contextmanager
    def checkpoint(self) -> Iterator[None]:
        tracer = self._inner or self
        outer = tracer._checkpoint
        tracer._checkpoint = next(tracer.checkpoints) if outer is None else outer
        yield
        tracer._checkpoint = outer

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        fake_mode = self.recorder.fake_mode
        composites = EagerComposites(self.recorder.options.eager_random, self.scan)
        torch.clear_autocast_cache()
        try:
            with (
                torch.autograd.set_multithreading_enabled(False),  # A GPU's backward stays in view.
                fake_mode,
                private.enable_python_dispatcher(),
                self.recorder,
                composites,
            ):
                yield
        except _CANNOT_BE_FAKED as error:
            raise Untraceable(_NEEDS_VALUES) from error
        finally:
            torch.clear_autocast_cache()
            fake_mode.shape_env.pending_fresh_unbacked_symbols.clear()

    def stand_in(
        self, like: Tensor, name: str, requires_grad: bool = False, is_leaf: bool = True
    ) -> Tensor:
        """A new input of the graph with the type of `like`, and a storage of its own."""

        def plain(part: Tensor) -> Tensor:
            if part.layout is not torch.strided or part.is_nested or part.is_quantized:
                raise Untraceable(f"an input is sparse, nested or quantized ({part.layout})")
            if part.is_conj() or part.is_neg():
                raise Untraceable("an input is a lazily conjugated or negated view")
            fake = TensorType.of(part).empty()
            self.recorder.add_input(fake, name)
            return fake

        def make() -> Tensor:
            layouts = iter(subclasses.outer_layouts(like))
            return subclasses.Structure.of(like).build(map(plain, subclasses.parts(like)), layouts)

        with self.recorder.fake_mode, torch.inference_mode(False), torch.enable_grad():
            if requires_grad and not is_leaf:
                return _Fresh.apply(torch.empty((), requires_grad=True), make)
            return make().requires_grad_(requires_grad)

    @contextlib.contextmanager
    def nested(self) -> Iterator[Tracer]:
        """For the body of a loop or a repeated layer, which has a graph of its own."""
        self._inner = inner = Tracer(self.recorder.fake_mode, self.recorder.options)
        inner.recorder.keeps_loops, inner.recorder.draws = False, self.recorder.draws
        inner.move_to(self.line)
        try:
            with private.disable_dispatch_modes():
                yield inner
        finally:
            self._inner = None

    def backward(
        self, outputs: Sequence[Tensor], edges: Sequence[Any]
    ) -> tuple[list[Tensor], Sequence[Tensor | None]]:
        """The tangents and the gradients."""
        self.recorder.effects.start_new_chain()
        tangents = []
        for n, output in enumerate(outputs):
            self.reach = {None: 1 << n}
            is_plain = subclasses.parts(output)[0] is output
            with self.recorder.fake_mode, private.enable_python_dispatcher():
                dense = torch.empty_like(output.detach()) if is_plain else output
            tangents.append(self.stand_in(dense, "tangent"))
        self.reach = reach_of(outputs)
        with self.recording(), private.disable_autocast():
            return tangents, torch.autograd.grad(outputs, edges, tangents, allow_unused=True)

    def finish(self, results: Sequence[Any], known: set[str]) -> Graph:
        """The graph, with symbolic numbers frozen. `known` names the symbols that inputs bind."""
        graph, known = self.recorder.graph, set(known)
        graph.output(list(results))
        for node in graph.nodes:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), frozen)
            node.meta["type"] = map_aggregate(node.meta.get("type"), frozen_type)
            if node.target is aten_graph.scan:  # Its symbols may since have been found equal.
                aten_graph.map_numbers(
                    node.args[0].graph, self.recorder.fake_mode.shape_env.replace
                )
            if revealed := _symbols(node.meta["type"]) - known:
                node.meta["binds"] = frozenset(revealed)
                known |= revealed
        return graph


def frozen_type(kind: Any) -> Any:
    if not isinstance(kind, TensorType):
        return frozen(kind)
    return TensorType(
        (*map(frozen, kind.shape),), (*map(frozen, kind.strides),), kind.dtype, kind.device
    )


def _symbols(kinds: Any) -> set[str]:
    numbers = (
        number
        for kind in leaves_of(kinds)
        for number in (kind.shape + kind.strides if isinstance(kind, TensorType) else [kind])
    )
    return {s.name for n in numbers if isinstance(n, sympy.Basic) for s in n.free_symbols}


def reach_of(outputs: Sequence[Tensor]) -> dict[Any, int]:
    reach: dict[Any, int] = {}
    pending = [(output.grad_fn, 1 << n) for n, output in enumerate(outputs)]
    while pending:
        node, bit = pending.pop()
        if node is not None and not reach.get(node, 0) & bit:
            reach[node] = reach.get(node, 0) | bit
            pending += ((following, bit) for following, _ in node.next_functions)
    return reach
