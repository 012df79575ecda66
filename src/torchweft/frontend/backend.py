"""The `torch.compile` backend: from Dynamo's graph to a compiled function."""

from __future__ import annotations

import functools
import operator
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torchweft.compat import dynamo, private
from torchweft.compat.attributes import forward_mode_level
from torchweft.compat.repairs import repair
from torchweft.core.errors import Untraceable
from torchweft.core.options import Options
from torchweft.core.records import Compilation, Remark
from torchweft.core.registry import registry
from torchweft.core.symbolic import hint_of
from torchweft.frontend.autograd.joint import Argument
from torchweft.frontend.autograd.traced import trace
from torchweft.frontend.compiled import CompiledFunction, InputsOverlap
from torchweft.frontend.dynamo import in_place, pieces
from torchweft.frontend.dynamo.benchmark import Benchmark
from torchweft.frontend.dynamo.cached import CachedTrace
from torchweft.frontend.dynamo.gain import warn_if_slower
from torchweft.frontend.dynamo.interpreter import GraphFunction, has_hint, number_of, user_line
from torchweft.frontend.tracing.fake_mode import new_fake_mode
from torchweft.frontend.tracing.tracer import Tracer
from torchweft.lowering.sizes import Sizes

_OVERLAP = "an input that is written shares memory with another"
_FORWARD_MODE = "forward-mode differentiation is on"
_NOT_AS_TRACED = "PyTorch gave it a tensor of another layout or type than it foretold"


def backend(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(backend="weft")` calls."""
    compiler = Backend(Options.parse({"mode": mode, **(options or {})}))
    compiled = compiler(graph, inputs)
    in_place.note(compiler.compilations)
    return compiled


class Backend:
    """A backend that remembers what it compiled."""

    __name__ = "weft"

    def __init__(self, options: Options) -> None:
        self.options = options
        self.compilations: list[Compilation] = []

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compilation = Compilation(self._cause(), line=_first_line(graph))
        if ending := dynamo.break_that_ends(graph):
            compilation.graph_break = Remark(*ending)
        compilation.forward.seconds["dynamo"] = dynamo.seconds_so_far()
        self.compilations.append(compilation)
        registry().compilations.append(compilation)
        dynamo.guard_against_new_hooks()
        with compilation.forward.compiling(compilation.line):
            repair(graph)
            return self._compile_whole(graph, inputs, compilation)

    def _cause(self) -> str:
        return dynamo.failed_guard() or dynamo.first_call()

    def _judge(self) -> None:
        """`torch.compile` makes a backend for each graph, but a step is that of them all."""
        warn_if_slower(registry().compilations)

    def _compile_whole(
        self, graph: GraphModule, inputs: Sequence[Any], compilation: Compilation
    ) -> Callable[..., Any]:
        # Dynamo's examples know nothing of an autocast that only the backend applies.
        if self.options.precision or not pieces.can_be_cut(graph):
            return self._compile(graph, inputs, compilation)
        for node in graph.graph.nodes:
            is_call = node.op.startswith("call_") and node.target is not operator.getitem
            if is_call and (reason := pieces.reason_for(node)):
                compilation.forward.fallbacks.append(
                    f"a call at {user_line(node) or '?'}, as {reason}"
                )
        return pieces.cut(graph, functools.partial(self._compile_piece, compilation))

    def _compile_piece(self, compilation: Compilation, graph: GraphModule) -> Callable[..., Any]:
        examples = [*map(pieces.example_of, graph.graph.find_nodes(op="placeholder"))]
        run, matches = self._compile(graph, examples, compilation), pieces.matcher(examples)

        def checked(*args: Any) -> Any:
            if matches(args):
                return run(*args)
            _list_fallback(graph, compilation, _NOT_AS_TRACED)
            return graph(*args)

        return checked

    def _compile(
        self, graph: GraphModule, inputs: Sequence[Any], compilation: Compilation
    ) -> Callable[..., Any]:
        program = GraphFunction(graph, self.options)
        try:
            compiled = self._function(graph, program, inputs, compilation)
        except Untraceable as cause:
            _list_fallback(graph, compilation, cause)
            return program.eager
        benchmark = Benchmark(graph, program.eager, self._judge)
        compilation.benchmarks.append(weakref.ref(benchmark))

        def run(*args: Any) -> Any:
            if forward_mode_level() >= 0:  # Dynamo has no guard on it.
                _list_fallback(graph, compilation, _FORWARD_MODE)
                return program.eager(*args)
            started = time.perf_counter()
            try:
                outputs = compiled(*args)
            except InputsOverlap:
                _list_fallback(graph, compilation, _OVERLAP)
                return program.eager(*args)
            benchmark.note(args, started)
            return program.nested(outputs)

        return run

    def _function(
        self,
        graph: GraphModule,
        program: GraphFunction,
        inputs: Sequence[Any],
        compilation: Compilation,
    ) -> CompiledFunction:
        fake_mode, arguments = _describe(graph, inputs)
        cached = CachedTrace(graph, arguments, self.options, fake_mode.shape_env)
        if not (traced := cached.read()):
            traced = trace(program, arguments, Tracer(fake_mode, self.options), compilation.forward)
            if program.structure is None:
                cached.write(traced)
        sizes = Sizes(fake_mode.shape_env)
        return CompiledFunction(program, traced, self.options, sizes, compilation)


def _list_fallback(graph: GraphModule, compilation: Compilation, reason: object) -> None:
    entry = f"a graph that starts at {_first_line(graph)}, because {reason}"
    if entry not in compilation.forward.fallbacks:
        compilation.forward.fallbacks.append(entry)


def _first_line(graph: GraphModule) -> str:
    return next(filter(None, map(user_line, graph.graph.nodes)), "?")


def _describe(graph: GraphModule, inputs: Sequence[Any]) -> tuple[Any, list[Argument]]:
    """Dynamo's own examples have the symbolic sizes, which its guards are written in."""
    if forward_mode_level() >= 0:
        raise Untraceable(_FORWARD_MODE)
    context: Any = private.TracingContext.try_get()
    fake_mode = new_fake_mode(context.fake_mode.shape_env if context else private.ShapeEnv())
    arguments = []
    for node, real in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
        example = node.meta.get("example_value", real) if context else real
        if isinstance(real, torch.ScriptObject):  # Dynamo's example is as its own trace left it.
            example = private.maybe_to_fake_obj(fake_mode, real)
        if not isinstance(real, Tensor):
            arguments.append(Argument(example))
            continue
        is_plain = type(real).__torch_dispatch__ in (
            Tensor.__torch_dispatch__,
            private.FakeTensor.__torch_dispatch__,
        )
        if not is_plain and not private.is_traceable_wrapper_subclass(real):
            raise Untraceable(f"{type(real).__name__} has no __tensor_flatten__")
        number = _number_in(node)
        arguments.append(Argument(example, real.requires_grad, real.is_leaf, number))
        if _hinted_layout(example) != _hinted_layout(real):
            raise Untraceable("the shape or the strides of an input are changed")
    return fake_mode, arguments


def _hinted_layout(tensor: Tensor) -> list[Any]:
    is_strided = tensor.layout is torch.strided
    return [*map(hint_of, (*tensor.shape, *tensor.stride()))] if is_strided else []


def _number_in(placeholder: Node) -> Any:
    """The number that an input stands for, even if only an inner graph reads it."""
    memo = getattr(placeholder.meta.get("example_value"), "item_memo", None)
    if isinstance(memo, torch.SymFloat) and has_hint(memo):
        return memo
    return next((n for n in map(number_of, placeholder.users) if n is not None), None)
