"""Runs a joint graph on fake tensors as one autograd function, so that Weft can trace it."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from torchweft.compat import private
from torchweft.core.descriptors import Descriptor, Gradient, Mutation, Tangent, Token
from torchweft.core.errors import CaptureError
from torchweft.core.graph import TensorType, exact_copy
from torchweft.core.symbolic import evaluator, hint_of
from torchweft.frontend.export.joint import LINE
from torchweft.frontend.export.operators import meaning_of
from torchweft.frontend.export.split import SplitGraph, is_original, refuse
from torchweft.frontend.tracing import subclasses
from torchweft.frontend.tracing.recorder import tensors_in
from torchweft.frontend.tracing.subclasses import Structure
from torchweft.frontend.tracing.tracer import Tracer


class JointInterpreter:
    """Takes the input tensors, then a value for each symbol. Gives the leaves of the result."""

    def __init__(self, split: SplitGraph) -> None:
        self._split = split
        self.sharing: list[int] = []
        """The differentiable results that share their memory with another."""

    def __call__(self, tracer: Tracer, args: Sequence[Any]) -> list[Any]:
        split, signature = self._split, self._split.signature
        inputs = dict(zip(signature.inputs, args, strict=False))
        run = _Run(split, tracer, dict(zip(signature.hints, args[len(inputs) :], strict=True)))
        tensors = _Function.apply(run, *inputs.values())
        values = inputs | run.results | dict(zip(run.tensors, tensors, strict=True))
        for descriptor in split.mutated:
            mutation, target = Mutation(descriptor), inputs[descriptor]
            with torch.set_grad_enabled(values[mutation].requires_grad):
                is_hidden = descriptor in signature.unversioned and not torch.is_grad_enabled()
                (target.data if is_hidden else target).copy_(values[mutation])
            values[mutation] = target
        for descriptor, (base, views) in split.aliases.items():
            view = run.views_of(values[base], views)
            is_detached = view.requires_grad and not split.specs[descriptor].requires_grad
            values[descriptor] = view.detach() if is_detached else view
        ends = {
            n: tracer.recorder.storages.of(subclasses.parts(values[x])[0])
            for n, x in enumerate(signature.results)
            if x in split.differentiable and values[x].requires_grad
        }
        counts = Counter(ends.values())
        self.sharing = [n for n, storage in ends.items() if counts[storage] > 1]
        return [values[x] for x in signature.results]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.run = run
        run.forward(inputs)
        constant = [x for x in run.tensors if x not in run.split.differentiable]
        ctx.mark_non_differentiable(*(run.results[x] for x in constant))
        return tuple(run.results[x] for x in run.tensors)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise CaptureError(
                "A joint graph holds one derivative, so it cannot serve create_graph=True. "
                "Use torchweft.compile, or take the inner gradient inside the exported module."
            )
        return None, *ctx.run.backward(tangents)


class _Run:
    def __init__(self, split: SplitGraph, tracer: Tracer, sizes: dict[str, Any]) -> None:
        self.split, self._tracer, self._sizes = split, tracer, sizes
        self._storages = tracer.recorder.storages
        self._values: dict[Node, Any] = {}
        self.results: dict[Descriptor, Any] = {}
        self.tensors: list[Descriptor] = []
        """The results that are tensors, which the autograd function returns."""

    def forward(self, inputs: Sequence[Tensor]) -> None:
        split, signature = self.split, self.split.signature
        for descriptor, tensor in zip(signature.inputs, inputs, strict=True):
            parts = subclasses.parts(tensor)
            # The backward reads what a mutated input was.
            self._bind(
                descriptor, [*map(exact_copy, parts)] if descriptor in split.mutated else parts
            )
        for descriptor, constant in signature.constants.items():
            is_symbolic = hasattr(constant, "free_symbols")
            self._bind(descriptor, [evaluator(constant)(self._sizes) if is_symbolic else constant])
        self._bind(Token("forward"), [None])
        for node in split.forward:
            self._run(node)
        self.results = {x: self._output(x) for x in split.results if x not in split.aliases}
        self.tensors = [x for x, value in self.results.items() if isinstance(value, Tensor)]

    def backward(self, tangents: Sequence[Tensor]) -> list[Tensor | None]:
        split, bits = self.split, {}
        for descriptor, tangent in zip(self.tensors, tangents, strict=True):
            if descriptor in split.differentiable:
                self._bind_tangent(descriptor, tangent)
                source = self._storages.read(subclasses.parts(tangent)[0])
                bits[descriptor] = source.meta.get("backward", -1)
        self._bind(Token("backward"), [None])
        reach, current = self._tracer.reach or {}, private.current_autograd_node()
        everything = reach.get(current, -1)
        for node in split.backward:
            reach[current] = 0
            for descriptor in split.reach[node]:
                reach[current] |= bits.get(descriptor, 0)
            self._run(node)
        reach[current] = everything
        return [self._gradient(x) for x in split.signature.inputs]

    def views_of(self, base: Tensor, views: Sequence[Node]) -> Tensor:
        for node in views:
            args, kwargs = map_arg((node.args[1:], node.kwargs), self._values.__getitem__)
            base = self._call(node, (base, *args), kwargs)
        return base

    def _bind(self, descriptor: Descriptor, parts: Sequence[Any]) -> None:
        for name, part in zip(self.split.parts(descriptor), parts, strict=True):
            if name in self.split.inputs:
                self._values[self.split.inputs[name]] = part

    def _bind_tangent(self, result: Descriptor, tangent: Tensor) -> None:
        if Structure.of(tangent) != self.split.specs[result].structure:
            raise CaptureError(
                f"The gradient of {result!r} is a {type(tangent).__name__}, but the graph was "
                "exported for one of the same tensor class as that result."
            )
        names = self.split.parts(Tangent(result))
        for name, part in zip(names, subclasses.parts(tangent), strict=True):
            if (node := self.split.inputs.get(name)) is not None:
                self._values[node] = _in_order_of(node.meta.get("val", part), part)

    def _run(self, node: Node) -> None:
        self._tracer.line = node.meta.get(LINE, f"node {node.name}")
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        try:
            self._values[node] = result = self._call(node, args, kwargs)
        except Exception as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            refuse(node, f"cannot run{self._blame(node)}: {type(error).__name__}: {reason}")
        for tensor in tensors_in((args, kwargs)):
            if self._storages.of(self._tracer.recorder.fake_of(tensor)).is_written:
                refuse(
                    node,
                    "writes to an input or a constant. Use the operator that returns a new tensor, "
                    "and return that as a Mutation if the input should change",
                )
        is_operator = isinstance(node.target, private.OpOverload | private.OpOverloadPacket)
        if result is None and not (
            is_operator or is_original(node) or node.target is operator.getitem
        ):
            refuse(
                node,
                "returns nothing, and Python code runs only while the graph is compiled. "
                "Make it an operator with torch.library.custom_op",
            )

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node.op == "get_attr":
            value = self.split.attributes[node]
            if getattr(value, "requires_grad", False):
                raise ValueError("only a parameter of the exported module can be trained")
            return value
        if node.op == "call_module":
            return self.split.attributes[node](*args, **kwargs)
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        return meaning_of(node, args, self._tracer.recorder)(*args, **kwargs)

    def _blame(self, node: Node) -> str:
        """Names the edit that changed a type, if this node only suffers from it."""
        pending, seen = [*node.all_input_nodes] if is_original(node) else [], set()
        while pending:
            operand = pending.pop(0)
            value, example = self._values[operand], operand.meta.get("val")
            if operand in seen or operand.op == "placeholder":
                continue
            if not is_original(operand) and isinstance(value, Tensor):
                return f" after `{operand.name}` gives {TensorType.of(value)}"
            seen.add(operand)
            pending += operand.all_input_nodes if _outwardly(value) != _outwardly(example) else []
        return ""

    def _gradient(self, descriptor: Descriptor) -> Tensor | None:
        names = self.split.parts(Gradient(descriptor))
        is_given = any(self.split.outputs.get(name) is not None for name in names)
        return self._output(Gradient(descriptor)) if is_given else None

    def _output(self, descriptor: Descriptor) -> Any:
        split = self.split
        spec = split.specs.get(descriptor)
        if spec is None:
            value = map_arg(split.outputs[descriptor], self._values.__getitem__)
            return self._own(value) if isinstance(value, Tensor) else value
        is_free = (
            not isinstance(descriptor, Gradient | Mutation)
            and descriptor not in split.differentiable
        )
        parts = [
            self._part(name, None if is_free else kind)
            for name, kind in zip(split.parts(descriptor), spec.types, strict=True)
        ]
        return spec.build(parts, self._sizes)

    def _part(self, descriptor: Descriptor, kind: TensorType | None) -> Tensor:
        node = self.split.outputs[descriptor]
        if not isinstance(node, Node):
            raise CaptureError(f"node `output` returns {node!r} for {descriptor!r}, not a tensor.")
        value = self._values[node]
        if not isinstance(value, Tensor):
            refuse(node, f"gives a {type(value).__name__} for {descriptor!r}, not a tensor")
        if kind is not None and not self._is_like(value, kind):
            found = f"{TensorType.of(value)} on {value.device}{self._blame(node)}"
            refuse(node, f"gives {found}, but {descriptor!r} must be {kind} on {kind.device}")
        return self._own(value)

    def _is_like(self, value: Tensor, kind: TensorType) -> bool:
        if (value.dtype, value.device, value.dim()) != (kind.dtype, kind.device, len(kind.shape)):
            return False
        return all(
            # A size that depends on data has a new symbol in each trace.
            any(symbol.name not in self._sizes for symbol in getattr(size, "free_symbols", ()))
            or found == evaluator(size)(self._sizes)
            for found, size in zip(value.shape, kind.shape, strict=True)
        )

    def _own(self, value: Tensor) -> Tensor:
        """A tensor that no other result is, and that is no view of a constant."""
        recorder = self._tracer.recorder
        storage = self._storages.of(recorder.fake_of(value))
        is_constant = storage.source and any(
            self._storages.of(fake) is storage for _, fake in recorder.lifted.values()
        )
        return value.clone() if is_constant else value.detach()


def _outwardly(value: Any) -> list[Any]:
    return [
        (x.dtype, [*map(hint_of, x.shape)], [*map(hint_of, x.stride())]) for x in tensors_in(value)
    ]


def _in_order_of(example: Tensor, tangent: Tensor) -> Tensor:
    """The graph takes views of a tangent as if it were laid out like the example."""
    strides = [*map(hint_of, example.stride())]
    if None in strides or len(strides) != tangent.dim():
        return tangent
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    ordered = tangent.permute(order)
    back = sorted(range(len(order)), key=order.__getitem__)
    return tangent if ordered.is_contiguous() else ordered.contiguous().permute(back)
