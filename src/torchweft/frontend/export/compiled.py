"""`compile_joint`: a joint graph, compiled and called like its module."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from torchweft.compat import private
from torchweft.compat.attributes import forward_mode_level
from torchweft.compat.export import JointWithDescriptors
from torchweft.compat.pytree import tree_unflatten
from torchweft.core.descriptors import Mutation
from torchweft.core.errors import CaptureError, Untraceable
from torchweft.core.options import Options
from torchweft.core.records import Compilation
from torchweft.core.registry import registry
from torchweft.core.symbolic import Values, all_of, frozen
from torchweft.frontend.autograd.joint import Argument
from torchweft.frontend.autograd.traced import trace
from torchweft.frontend.backend import Backend
from torchweft.frontend.compiled import CompiledFunction, InputsOverlap
from torchweft.frontend.export.aot import from_pytorch
from torchweft.frontend.export.calls import CallChecker
from torchweft.frontend.export.interpreter import JointInterpreter
from torchweft.frontend.export.joint import Joint
from torchweft.frontend.export.shapes import new_size
from torchweft.frontend.export.signature import name_of
from torchweft.frontend.export.split import SplitGraph
from torchweft.frontend.tracing.fake_mode import new_fake_mode
from torchweft.frontend.tracing.tracer import Tracer
from torchweft.lowering.sizes import Sizes


def compile_joint(joint: Any, **options: Any) -> Callable[..., Any]:
    """Compiles a `Joint`, edited or not, into a function that is called like its module.

    It also takes what PyTorch's `aot_export_joint_with_descriptors` returns. The function then
    takes the parameters and the buffers before the module's own arguments.
    """
    parsed = Options.parse(options)
    if parsed.precision:
        raise ValueError("A joint graph has its types already. Export it under torch.autocast.")
    if isinstance(joint, JointWithDescriptors):
        joint = from_pytorch(joint)
    if not isinstance(joint, Joint):
        raise TypeError(f"expected what export_joint returns, not a {type(joint).__name__}")
    return CompiledJoint(SplitGraph(joint), parsed)


class _Variant:
    """The graph, compiled for the inputs that need a gradient and for a range of sizes."""

    def __init__(
        self,
        split: SplitGraph,
        trained: Sequence[bool],
        sizes: Values,
        options: Options,
        compilation: Compilation,
    ) -> None:
        self._env = private.ShapeEnv()
        fake_mode = new_fake_mode(self._env)
        symbols = {
            name: new_size(self._env, size) if size > 1 else size for name, size in sizes.items()
        }
        self._symbols = {name: frozen(symbol) for name, symbol in symbols.items()}
        self._guard_count, self._guards = -1, all_of([])
        with (
            private.unset_fake_temporarily(),  # PyTorch's export leaves one on in its `ExitStack`.
            torch.inference_mode(False),
            torch.set_grad_enabled(any(trained)),
            private.disable_autocast(),
        ):
            with fake_mode:
                arguments = [
                    Argument(
                        spec.empty(symbols), is_trained, Mutation(x) not in split.differentiable
                    )
                    for (x, spec), is_trained in zip(
                        split.signature.inputs.items(), trained, strict=True
                    )
                ]
            arguments += map(Argument, symbols.values())
            self.interpreter = JointInterpreter(split)
            try:
                run, tracer = self.interpreter, Tracer(fake_mode, options)
                traced = trace(run, arguments, tracer, compilation.forward)
                self.function = CompiledFunction(
                    run, traced, options, Sizes(self._env), compilation
                )
            except Untraceable as cause:
                raise CaptureError(f"Weft cannot compile this graph, because {cause}.") from cause

    def serves(self, sizes: Values) -> bool:
        values = {}
        for name, symbol in self._symbols.items():
            if isinstance(symbol, sympy.Symbol) and sizes[name] > 1:
                values[symbol.name] = sizes[name]
            elif symbol != sizes[name]:
                return False
        if self._guard_count != len(self._env.guards):  # A backward adds some when it is compiled.
            guards = [guard.expr for guard in self._env.guards]
            self._guards, self._guard_count = all_of(guards), len(guards)
        return self._guards(values)


class CompiledJoint:
    def __init__(self, split: SplitGraph, options: Options) -> None:
        self._split, self._checker, self._weft_backend = (
            split,
            CallChecker(split.signature),
            Backend(options),
        )
        self._variants: dict[tuple[bool, ...], list[_Variant]] = {}
        self._lock = threading.RLock()
        inputs = split.signature.inputs
        self._written = {
            n: Mutation(x) in split.differentiable
            for n, x in enumerate(inputs)
            if x in split.mutated
        }
        """The positions of the inputs that are written, and whether autograd sees the write."""
        # Compiled now, so that a broken edit is refused now.
        trained = tuple(spec.requires_grad for spec in inputs.values())
        self._variant(trained, split.signature.hints)

    def __reduce__(self) -> Any:
        raise TypeError("a compiled joint graph is not copied or pickled. Export the module again")

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if forward_mode_level() >= 0:
            raise CaptureError("A joint graph has no forward-mode derivative. Call the module.")
        signature = self._split.signature
        given, sizes = self._checker.gather(args, kwargs)
        with torch.set_grad_enabled(torch.is_grad_enabled() and signature.is_grad_enabled):
            variant = self._variant(self._trained(given), sizes)
            tensors = self._checker.laid_out(given, sizes, self._written)
            try:
                results = variant.function(*tensors, *(sizes[name] for name in signature.hints))
            except InputsOverlap:
                self._checker.refuse_overlap()
            self._copy_back(given, tensors)
            originals = {
                id(copy): x for x, copy in zip(given, tensors, strict=True) if copy is not x
            }
            results = [originals.get(id(x), x) for x in results]
            for n in variant.interpreter.sharing:
                results[n] = _Shared.apply(results[n])
        return tree_unflatten(results, signature.result_structure)

    def _trained(self, tensors: Sequence[Tensor]) -> tuple[bool, ...]:
        if not torch.is_grad_enabled():
            return (False,) * len(tensors)
        inputs = self._split.signature.inputs.items()
        for n, ((descriptor, spec), tensor) in enumerate(zip(inputs, tensors, strict=True)):
            if tensor.requires_grad and not spec.requires_grad:
                raise ValueError(
                    f"{name_of(descriptor)} needs a gradient, but it did not when the graph was "
                    "exported. Detach it, or export the module again."
                )
            if self._written.get(n) and tensor.requires_grad and tensor.is_leaf:
                raise RuntimeError(
                    f"{name_of(descriptor)} is a leaf that needs a gradient, and the graph writes "
                    "to it in place. Pass a clone."
                )
        return tuple(tensor.requires_grad for tensor in tensors)

    def _variant(self, trained: tuple[bool, ...], sizes: Values) -> _Variant:
        with self._lock:
            variants = self._variants.setdefault(trained, [])
            for variant in variants:
                if variant.serves(sizes):
                    return variant
            compilations = self._weft_backend.compilations
            cause = "other sizes" if variants else "other inputs needing a gradient"
            compilation = Compilation(
                f"a joint graph, for {cause}" if compilations else "a joint graph"
            )
            ordered = {name: sizes[name] for name in self._split.signature.hints}
            options = self._weft_backend.options
            variants.append(_Variant(self._split, trained, ordered, options, compilation))
            compilations.append(compilation)
            registry().compilations.append(compilation)
            return variants[-1]

    def _copy_back(self, given: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        for n, is_recorded in self._written.items():
            if given[n] is not tensors[n]:
                with torch.set_grad_enabled(torch.is_grad_enabled() and is_recorded):
                    given[n].copy_(tensors[n])


class _Shared(torch.autograd.Function):
    """Autograd refuses to write to what this returns.

    It cannot know that two results share memory: a write to one would spoil the other's gradient.
    """

    @staticmethod
    def forward(ctx: Any, result: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> Tensor | None:
        return tangent
