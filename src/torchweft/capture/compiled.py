"""A traced function, compiled and callable, with an autograd node of our own.

The node leaves gradients unmaterialised and compiles a backward for each set of outputs that get
one. Under `create_graph` it instead traces the derivative as one more function like this one.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from torchweft.capture import subclasses
from torchweft.capture.joint import Argument, Function, Joint, trace_joint
from torchweft.capture.overlap import OverlapCheck
from torchweft.capture.tracing import Tracer
from torchweft.core import graph as aten_graph
from torchweft.core import private
from torchweft.core.errors import CaptureError, Untraceable
from torchweft.core.options import Options
from torchweft.core.records import Compilation, GraphRecord
from torchweft.core.symbolic import SEED, Values, evaluator
from torchweft.lowering.calls import with_strides
from torchweft.lowering.sizes import Sizes
from torchweft.passes.absent import without_absent_tangents
from torchweft.passes.attention import fuse_attention
from torchweft.passes.partition import partition
from torchweft.pipeline import Handover, compile_graph
from torchweft.runtime.registers import addresses_of

_REMEMBERED_DERIVATIVES = 32


class InputsOverlap(Exception):
    """Raised before anything has run."""


def draw_seed() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))


class CompiledFunction:
    def __init__(
        self,
        function: Function,
        arguments: Sequence[Argument],
        fake_mode: Any,
        options: Options,
        compilation: Compilation,
        record: GraphRecord,
    ) -> None:
        self._function, self._options, self._compilation = function, options, compilation
        self._autocast = (
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        )
        self._starts_with_grad = torch.is_grad_enabled()
        with private.ignoring_saved_tensor_hooks():  # They are the caller's, for real tensors.
            self.joint = joint = trace_joint(function, arguments, Tracer(fake_mode, options))
        self._sizes = Sizes(fake_mode.shape_env)
        if not joint.differentiable:
            forward, handover = fuse_attention(joint.graph), Handover()
        else:
            self._parts = partition(
                joint.graph, joint.output_count, self._sizes, options.memory_budget
            )
            forward, handover = self._parts.forward, Handover(saved=self._parts.saved)
        self._forward = compile_graph(forward, self._sizes, handover, options, record)
        inputs = aten_graph.placeholders(forward)
        self._overlaps = OverlapCheck(inputs, joint.overwritten) if joint.overwritten else None
        self._is_flat = not joint.has_subclasses and joint.graph_arguments == [
            *range(len(arguments))
        ]
        self._lock = threading.RLock()
        self._backwards: dict[int, _Backward] = {}
        self._derivative = functools.lru_cache(_REMEMBERED_DERIVATIVES)(self._compile_derivative)

    def __call__(self, *args: Any, seed: int | None = None) -> list[Any]:
        joint = self.joint
        flat, inputs = self._flattened(args)
        values = {name: bind(flat) for name, bind in joint.binders.items()}
        if self._overlaps and self._overlaps(addresses_of(inputs), values):
            raise InputsOverlap
        if joint.draws:
            values[SEED.name] = draw_seed() if seed is None else seed
        if not joint.differentiable:
            results = self._results(flat, self._forward(inputs, values)[0], values)
        elif self._starts_with_grad:
            results = self._apply(args, values)
        else:
            with torch.enable_grad():
                results = self._apply(args, values)
        if joint.written_inside:
            torch.autograd.graph.increment_version(
                [args[n] for n, bumps in joint.written_inside.items() if bumps]
            )
        for write in joint.written_outside:
            with torch.set_grad_enabled(write.is_differentiated):
                target = args[write.position]
                (target if write.bumps_version else target.data).copy_(results[write.result])
        outputs = [take(args, results, values) for take in joint.outputs]
        if joint.leaves_grad_enabled is not None:
            torch.set_grad_enabled(joint.leaves_grad_enabled)
        return outputs

    def _flattened(self, args: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The arguments without subclasses, and the inputs of the graph."""
        joint = self.joint
        if self._is_flat:
            return args, [*args, *joint.constants]
        flat = (
            [part for arg in args for part in subclasses.parts(arg)]
            if joint.has_subclasses
            else args
        )
        return flat, [flat[n] for n in joint.graph_arguments] + joint.constants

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
        return _Node.apply(self, values, *args)  # type: ignore[no-untyped-call]

    def forward(self, ctx: Any, values: Values, args: Sequence[Any]) -> tuple[Tensor, ...]:
        joint, parts = self.joint, self._parts
        flat, inputs = self._flattened(args)
        originals = list(args)
        for n in joint.written_inside:
            originals[n] = args[n].clone()
        outputs, slab = self._forward(inputs, values)
        ctx.save_for_backward(
            slab,
            *[inputs[n] for n in parts.kept_inputs],
            *[outputs[n] for n in parts.kept_outputs],
            *outputs[joint.output_count :],
        )
        # Only a higher derivative needs these, and only it should mind if they change.
        ctx.originals = (
            originals + outputs[joint.output_count - joint.remembered : joint.output_count]
        )
        ctx.versions = _versions(originals)
        ctx.function, ctx.values = self, values
        ctx.set_materialize_grads(False)
        results = self._results(flat, outputs, values)
        if len(joint.differentiable) < len(results):
            ctx.mark_non_differentiable(
                *(x for n, x in enumerate(results) if n not in joint.differentiable)
            )
        return tuple(results)

    def backward(self, ctx: Any, given: Sequence[Tensor | None]) -> list[Tensor | None]:
        joint, (slab, *saved) = self.joint, ctx.saved_tensors
        places = [k for k, n in enumerate(joint.differentiable) if given[n] is not None]
        tangents: list[Any] = [given[joint.differentiable[k]] for k in places]
        is_as_traced = all(
            subclasses.Structure.of(tangent) == joint.tangent_structures[k]
            for k, tangent in zip(places, tangents, strict=True)
            if joint.has_subclasses or type(tangent) is not Tensor
        )
        if not places:
            gradients: Sequence[Tensor | None] = [None] * len(joint.differentiated)
        elif torch.is_grad_enabled() or not is_as_traced:
            gradients = self._differentiate(ctx, tuple(places), tangents)
        else:
            gradients = self._backward_for(sum(1 << k for k in places))(
                saved, tangents, ctx.values, slab
            )
        by_argument: list[Tensor | None] = [None] * len(ctx.versions)
        for n, gradient in zip(joint.differentiated, gradients, strict=True):
            by_argument[n] = gradient
        if not private.backward_keeps_graph():
            ctx.originals = None
        return by_argument

    def _new_record(self) -> GraphRecord:
        self._compilation.backwards.append(GraphRecord())
        return self._compilation.backwards[-1]

    def _backward_for(self, present: int) -> _Backward:
        with self._lock:
            if present not in self._backwards:
                first = len(self._parts.kept_inputs) + len(self._parts.kept_outputs)
                shift, forward = first - self.joint.output_count, self._forward
                saved = list(enumerate(forward.program.outputs))[self.joint.output_count :]
                strides = {n + shift: view.strides for n, view in saved}
                handover = Handover(0, strides, [n + shift for n in forward.packed_outputs])
                graph = without_absent_tangents(self._parts.backward, present)
                compile = functools.partial(
                    compile_graph,
                    sizes=self._sizes,
                    handover=handover,
                    options=self._options,
                    record=self._new_record(),
                )
                self._backwards[present] = _Backward(graph, self.joint, compile)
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
            derivative = self._derivative(places, _Signature(args), torch.is_grad_enabled())
        return derivative(*args, seed=ctx.values.get(SEED.name))

    def _compile_derivative(
        self, places: tuple[int, ...], signature: _Signature, creates_graph: bool
    ) -> CompiledFunction:
        joint, count = self.joint, len(signature.arguments) - len(places) - self.joint.remembered
        written = {*joint.written_inside, *(write.position for write in joint.written_outside)}

        def derivative(tracer: Tracer, args: Sequence[Any]) -> Sequence[Any]:
            remembered, tangents = args[count : -len(places)], args[-len(places) :]
            with torch.enable_grad():
                inputs = [x.clone() if n in written else x for n, x in enumerate(args[:count])]
            with (
                torch.set_grad_enabled(self._starts_with_grad),
                torch.autocast("cpu", self._autocast, enabled=self._autocast is not None),
                tracer.recorder.replaying(remembered),
            ):
                outputs = self._function(tracer, inputs)
            results = [
                joint.results[joint.differentiable[k]].among(inputs, outputs) for k in places
            ]
            sources = [args[n] for n in joint.differentiated]
            return torch.autograd.grad(
                results, sources, tangents, create_graph=creates_graph, allow_unused=True
            )

        fake_mode = private.FakeTensorMode(shape_env=private.ShapeEnv())
        try:
            return CompiledFunction(
                derivative,
                signature.release(fake_mode),
                fake_mode,
                self._options,
                self._compilation,
                self._new_record(),
            )
        except Untraceable as cause:
            raise CaptureError(
                f"Weft cannot differentiate a compiled graph again, because {cause}. "
                "Wrap that part of the model in torch.compiler.disable."
            ) from cause


def _versions(values: Sequence[Any]) -> list[int]:
    return [x._version if isinstance(x, Tensor) and not x.is_inference() else 0 for x in values]


class _Signature:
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
        return isinstance(other, _Signature) and self._key == other._key

    def release(self, fake_mode: Any) -> list[Argument]:
        """The arguments to trace with. A cache that holds the signature then holds no tensor."""
        args, self.arguments = self.arguments, []
        return [
            Argument(
                private.maybe_to_fake_obj(fake_mode, x) if isinstance(x, torch.ScriptObject) else x,
                getattr(x, "requires_grad", False),
            )
            for x in args
        ]


class _Backward:
    """The backward for one set of tangents."""

    def __init__(self, graph: Graph, joint: Joint, compile: Callable[[Graph], Any]) -> None:
        gradients = aten_graph.outputs(graph)
        self._is_present = [gradient is not None for gradient in gradients]
        graph.output_node().args = ([gradient for gradient in gradients if gradient is not None],)
        tangents = [node for node in aten_graph.placeholders(graph) if "backward" in node.meta]
        self._strides = evaluator([node.meta["type"].strides for node in tangents])
        self._joint, self._run = joint, compile(graph)

    def __call__(
        self, saved: list[Tensor], tangents: Sequence[Tensor], values: Values, slab: Tensor | None
    ) -> list[Tensor | None]:
        joint = self._joint
        if joint.has_subclasses:
            tangents = [part for tangent in tangents for part in subclasses.parts(tangent)]
        outputs = iter(
            self._run(
                [*saved, *map(with_strides, tangents, self._strides(values))], dict(values), slab
            )[0]
        )
        plain = iter([next(outputs) if is_present else None for is_present in self._is_present])
        if not joint.has_subclasses:
            return [assemble and next(plain) for assemble in joint.gradient_assemblers]
        gradients = []
        for assemble in joint.gradient_assemblers:
            parts = [next(plain) for _ in range(assemble.count if assemble else 0)]
            is_whole = assemble and all(part is not None for part in parts)
            gradients.append(assemble(iter(parts), values) if assemble and is_whole else None)
        return gradients


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: CompiledFunction, values: Values, *args: Any) -> Any:
        return function.forward(ctx, values, args)

    @staticmethod
    @torch.compiler.disable  # A backward may start inside a frame that Dynamo is watching.
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        return None, None, *ctx.function.backward(ctx, tangents)
