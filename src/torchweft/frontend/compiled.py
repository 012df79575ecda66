"""A traced function, compiled and callable, with an autograd node of our own.

The node leaves gradients unmaterialised and compiles a backward for each set of outputs that get
one. Under `create_graph` it instead traces the derivative as one more function like this one.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph

from torchweft import pipeline
from torchweft.caching.plans import compile_or_recall
from torchweft.compat import batches, private
from torchweft.compat.attributes import function_of, version_of
from torchweft.compat.batches import Gradients
from torchweft.core import graph as aten_graph
from torchweft.core.errors import CaptureError, Untraceable
from torchweft.core.options import Options
from torchweft.core.randomness import draw_seed
from torchweft.core.records import Compilation, GraphRecord
from torchweft.core.symbolic import SEED, Values
from torchweft.frontend.autograd.backward import Backward
from torchweft.frontend.autograd.derivative import ArgumentKey, Retraceable
from torchweft.frontend.autograd.joint import Component, Function
from torchweft.frontend.autograd.overlap import OverlapCheck
from torchweft.frontend.autograd.saved import as_saved, layouts_of
from torchweft.frontend.autograd.traced import Traced, trace
from torchweft.frontend.tracing import subclasses
from torchweft.frontend.tracing.fake_mode import new_fake_mode
from torchweft.frontend.tracing.tracer import Tracer
from torchweft.graph.simplify import without_dead_nodes
from torchweft.lowering.sizes import Sizes
from torchweft.pipeline import Activations
from torchweft.runtime.executable import Executable
from torchweft.runtime.frame import addresses_of
from torchweft.targets.registry import Targets

_REMEMBERED_DERIVATIVES = 32
_MOST_NODES = 8


class InputsOverlap(Exception):
    """Raised before anything has run."""


class _Run(NamedTuple):
    """What a forward has left."""

    originals: list[Any]
    remembered: list[Tensor]
    activations: Tensor | None
    saved: list[Tensor]
    results: list[Tensor]
    places: Sequence[int]
    """Of `results`, among all of the function's."""


class CompiledFunction:
    def __init__(
        self,
        function: Function,
        traced: Traced,
        options: Options,
        sizes: Sizes,
        compilation: Compilation,
        record: GraphRecord | None = None,
    ) -> None:
        """`function` is what was traced. `record` is by default that of the forward."""
        self._options, self._sizes, self._compilation = options, sizes, compilation
        self._retraceable, record = Retraceable.here(function), record or compilation.forward
        self.joint = joint = traced.joint
        if traced.parts:
            self._parts = traced.parts
        targets = Targets.local(options)
        activations = Activations(traced.parts.saved if traced.parts else 0)
        compiled = compile_or_recall(joint.graph, targets, options, sizes, record, activations)
        self._forward, self._strides = pipeline.load(compiled.plan, record), compiled.strides
        # One node would free, and go on into, graphs that eager leaves for a later backward.
        is_split = traced.is_step and 1 < len(joint.components) <= _MOST_NODES
        self._components = [*map(self._needs_of, joint.components)] if is_split else []
        self._bumped = [n for n, bumps in joint.written_inside.items() if bumps]
        inputs = aten_graph.placeholders(joint.graph)
        self._overlaps = OverlapCheck(inputs, joint.overwritten) if joint.overwritten else None
        self._lock = threading.RLock()
        self._backwards: dict[int, Backward] = {}
        self._derivative = functools.lru_cache(_REMEMBERED_DERIVATIVES)(self._compile_derivative)

    def __call__(
        self, *args: Any, seed: int | None = None, known: Values | None = None
    ) -> list[Any]:
        """`known` has the value of every symbol, if the caller has found them already."""
        joint = self.joint
        flat, inputs = self._flattened(args)
        values = known or {name: bind(flat) for name, bind in joint.binders.items()}
        addresses = addresses_of(inputs)
        if self._overlaps and self._overlaps(addresses, values):
            raise InputsOverlap
        if joint.draws:
            values[SEED.name] = draw_seed(joint.generator) if seed is None else seed
        if not joint.differentiable:
            results = self._results(flat, self._forward(inputs, values, None, addresses)[0], values)
        elif self._retraceable.is_grad_enabled:
            results = self._apply(args, values)
        else:
            with torch.enable_grad():
                results = self._apply(args, values)
        if self._bumped:
            private.increment_versions(map(args.__getitem__, self._bumped))
        for write in joint.written_outside:
            with torch.set_grad_enabled(write.is_differentiated):
                target = args[write.position]
                (target if write.bumps_version else target.data).copy_(results[write.result])
        outputs = [take(args, results, values) for take in joint.outputs]
        if joint.leaves_grad_enabled is not None:
            torch.set_grad_enabled(joint.leaves_grad_enabled)
        return outputs

    def _compile_backward(
        self, record: GraphRecord, activations: Activations, graph: Graph
    ) -> Executable:
        targets = Targets.local(self._options)
        plan, _ = compile_or_recall(graph, targets, self._options, self._sizes, record, activations)
        return pipeline.load(plan, record)

    def _flattened(self, args: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The arguments without subclasses, and the inputs of the graph."""
        joint, flat = self.joint, args
        if joint.has_subclasses:
            flat = [part for arg in args for part in subclasses.parts(arg)]
        return flat, [*map(flat.__getitem__, joint.graph_arguments), *joint.constants]

    def _results(
        self, flat: Sequence[Any], outputs: Sequence[Tensor], values: Values
    ) -> list[Tensor]:
        plain = [take(flat, outputs, values) for take in self.joint.result_parts]
        if not self.joint.has_subclasses:
            return plain
        remaining = iter(plain)
        return [assemble(remaining, values) for assemble in self.joint.result_assemblers]

    def _apply(self, args: Sequence[Any], values: Values) -> Any:
        if self.joint.written_outside:
            args = list(args)
            for write in self.joint.written_outside:
                args[write.position] = aten_graph.exact_copy(args[write.position])
        if not self._components:
            return _Node.apply(self, values, None, *args)
        with torch.no_grad():
            run = self._run(values, args)
        results = list(run.results)
        for component, places, needs in self._components:
            # Autograd must not mind a write to what this one does not read.
            saved = [x if n in needs else x.data for n, x in enumerate(run.saved)]
            part = run._replace(saved=saved, results=[results[n] for n in places], places=places)
            own = (x if n in component.arguments else None for n, x in enumerate(args))
            for n, result in zip(places, _Node.apply(self, values, part, *own), strict=True):
                results[n] = result
        return results

    def _needs_of(self, component: Component) -> tuple[Component, list[int], Container[int]]:
        """With the places of its results, and those of the saved tensors that it may read."""
        places = [n for k, n in enumerate(self.joint.differentiable) if component.results >> k & 1]
        graph = pipeline.prepare_backward(self._parts, component.results)
        graph = without_dead_nodes(graph)
        visible = len(self._parts.kept_inputs) + len(self._parts.kept_outputs)
        unread = {n for n, x in enumerate(aten_graph.placeholders(graph)[:visible]) if not x.users}
        return component, places, set(range(visible + self._parts.saved)) - unread

    def _run(self, values: Values, args: Sequence[Any]) -> _Run:
        joint, parts = self.joint, self._parts
        flat, inputs = self._flattened(args)
        originals = list(args)
        for n in joint.written_inside:
            originals[n] = args[n].clone()
        outputs, activations = self._forward(inputs, values)
        saved = [
            *[inputs[n] for n in parts.kept_inputs],
            *[outputs[n] for n in parts.kept_outputs],
            *outputs[joint.output_count :],
        ]
        remembered = outputs[joint.output_count - joint.remembered : joint.output_count]
        results = self._results(flat, outputs, values)
        return _Run(originals, remembered, activations, saved, results, range(len(results)))

    def forward(self, ctx: Any, values: Values, run: _Run | None, args: Sequence[Any]) -> Any:
        """With `run`, the program has run already, and the node is for some of its results."""
        run = run or self._run(values, args)
        ctx.save_for_backward(run.activations, *run.saved)
        ctx.layouts = layouts_of(run.saved)
        # Only a higher derivative needs these, and only it should mind if they change.
        ctx.originals, ctx.versions = run.originals + run.remembered, _versions(run.originals)
        ctx.function, ctx.values, ctx.places = self, values, run.places
        ctx.set_materialize_grads(False)
        if len(self.joint.differentiable) < len(run.results):
            ctx.mark_non_differentiable(
                *(x for n, x in enumerate(run.results) if n not in self.joint.differentiable)
            )
        return tuple(run.results)

    def backward(self, ctx: Any, given: Gradients) -> Gradients:
        started, by_place = time.perf_counter(), dict(zip(ctx.places, given, strict=True))
        given = [*map(by_place.get, range(len(self.joint.results)))]
        gradients = self._gradients(ctx, as_saved(ctx.saved_tensors, ctx.layouts), given)
        if not private.backward_keeps_graph():
            ctx.originals = None
        self._compilation.seconds_in_backward += time.perf_counter() - started
        return [
            x if is_wanted else None
            for x, is_wanted in zip(gradients, ctx.needs_input_grad[3:], strict=True)
        ]

    def _gradients(self, ctx: Any, kept: Sequence[Any], given: Gradients) -> Gradients:
        joint, (activations, *saved) = self.joint, kept
        places = [k for k, n in enumerate(joint.differentiable) if given[n] is not None]
        tangents: list[Any] = [given[joint.differentiable[k]] for k in places]
        if any(map(batches.is_batched, tangents)):
            return batches.one_at_a_time(functools.partial(self._gradients, ctx, kept), given)
        is_as_traced = all(
            subclasses.Structure.of(tangent) == joint.tangent_structures[k]
            for k, tangent in zip(places, tangents, strict=True)
            if joint.has_subclasses or type(tangent) is not Tensor
        )
        if not places:
            gradients: Gradients = [None] * len(joint.differentiated)
        elif torch.is_grad_enabled() or not is_as_traced:
            gradients = self._differentiate(ctx, tuple(places), tangents)
        else:
            gradients = self._backward_for(sum(1 << k for k in places))(
                saved, tangents, ctx.values, activations
            )
        by_argument: list[Tensor | None] = [None] * len(ctx.versions)
        for n, gradient in zip(joint.differentiated, gradients, strict=True):
            by_argument[n] = gradient
        return by_argument

    def _new_record(self) -> GraphRecord:
        self._compilation.backwards.append(GraphRecord())
        return self._compilation.backwards[-1]

    def _backward_for(self, present: int) -> Backward:
        with self._lock:
            if present not in self._backwards:
                first = len(self._parts.kept_inputs) + len(self._parts.kept_outputs)
                shift = first - self.joint.output_count
                saved = list(enumerate(self._strides))[self.joint.output_count :]
                strides = {n + shift: layout for n, layout in saved}
                packed = [n + shift for n in self._forward.plan.packed_outputs]
                graph = pipeline.prepare_backward(self._parts, present)
                record = self._new_record()
                activations = Activations(0, strides, packed)
                compile = functools.partial(self._compile_backward, record, activations)
                with record.compiling(f"the backward of {self._compilation.line}"):
                    self._backwards[present] = Backward(graph, self.joint, compile)
            return self._backwards[present]

    def _differentiate(
        self, ctx: Any, places: tuple[int, ...], tangents: Sequence[Tensor]
    ) -> list[Any]:
        if _versions(ctx.originals[: len(ctx.versions)]) != ctx.versions:
            raise RuntimeError(
                "An input of a compiled function was modified by an inplace operation before its "
                "gradient was taken with create_graph=True. Pass the function a clone instead."
            )
        args = [*ctx.originals, *tangents]
        with self._lock, private.disable_dispatch_modes():
            derivative = self._derivative(places, ArgumentKey(args), torch.is_grad_enabled())
        return derivative(*args, seed=ctx.values.get(SEED.name))

    def _compile_derivative(
        self, places: tuple[int, ...], key: ArgumentKey, creates_graph: bool
    ) -> CompiledFunction:
        derivative = self._retraceable.derivative(self.joint, places, creates_graph)
        fake_mode = new_fake_mode(private.ShapeEnv())
        tracer, record = Tracer(fake_mode, self._options), self._new_record()
        try:
            traced = trace(derivative, key.release(fake_mode), tracer, record)
            sizes = Sizes(fake_mode.shape_env)
            return CompiledFunction(
                derivative, traced, self._options, sizes, self._compilation, record
            )
        except Untraceable as cause:
            raise CaptureError(
                f"Weft cannot differentiate a compiled graph again, because {cause}. "
                "Wrap that part of the model in torch.compiler.disable."
            ) from cause


def _versions(values: Sequence[Any]) -> list[int]:
    return [version_of(x) if isinstance(x, Tensor) and not x.is_inference() else 0 for x in values]


def is_compiled(node: Any) -> bool:
    return function_of(node) is _Node


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: CompiledFunction, values: Values, run: Any, *args: Any) -> Any:
        return function.forward(ctx, values, run, args)

    @staticmethod
    @torch.compiler.disable  # A backward may start inside a frame that Dynamo is watching.
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        return None, None, None, *ctx.function.backward(ctx, tangents)
