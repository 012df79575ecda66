"""The Python side of an operator that runs in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torchweft.core import graph
from torchweft.core.errors import Untraceable, WeftError
from torchweft.core.symbolic import Values, evaluator
from torchweft.lowering.libraries import workspaces_of

aten = torch.ops.aten


def _is_traced_wrongly(node: Node) -> bool:
    """PyTorch's fake `unique_consecutive` has wrong shapes for a vector's or a negative `dim`."""
    if node.target is not aten.unique_consecutive.default:
        return False
    dim: Any = node.args[3] if len(node.args) > 3 else node.kwargs.get("dim")
    return dim is not None and (dim < 0 or len(node.all_input_nodes[0].meta["type"].shape) == 1)


class Invoker:
    """Calls a node's operator. Its results get the layout that the kernels were compiled for."""

    def __init__(self, node: Node) -> None:
        self._op, self._name = graph.operator_of(node), graph.operator_name(node)
        if _is_traced_wrongly(node):
            raise Untraceable(f"PyTorch cannot tell the shapes that {self._name} returns")
        is_ordered = node.target is graph.ordered
        args = node.args[2:] if is_ordered else node.args
        self._leaves, self._structure = tree_flatten((args, dict(node.kwargs)))
        self.operands = [leaf for leaf in self._leaves if isinstance(leaf, Node)]
        self._operand_places = [n for n, leaf in enumerate(self._leaves) if isinstance(leaf, Node)]
        self._symbolic = [
            (n, evaluator(leaf))
            for n, leaf in enumerate(self._leaves)
            if isinstance(leaf, sympy.Basic)
        ]
        self.numbers = tuple(self._leaves[n] for n, _ in self._symbolic)
        for n in self._operand_places:
            self._leaves[n] = None
        self.workspaces = workspaces_of(self._op)
        self._binds = node.meta.get("binds", frozenset())
        self._kinds = tree_leaves(node.meta["type"][1] if is_ordered else node.meta["type"])
        self._layouts: dict[int, Callable[[Values], Any]] = {
            n: evaluator((kind.shape, kind.strides))
            for n, kind in enumerate(self._kinds)
            if isinstance(kind, graph.TensorType)
        }

    def __call__(self, values: Values, *operands: Any) -> list[Tensor]:
        leaves = self._leaves.copy()
        for n, operand in zip(self._operand_places, operands, strict=True):
            leaves[n] = operand
        for n, evaluate in self._symbolic:
            leaves[n] = evaluate(values)
        args, kwargs = tree_unflatten(leaves, self._structure)
        result = self._op(*args, **kwargs)
        results = [result] if isinstance(result, Tensor) else tree_leaves(result)
        if self._binds:
            self._bind(values, results)
        return [
            results[n]
            if n in self.workspaces
            else self._conformed(results[n], self._kinds[n], *layout(values))
            for n, layout in self._layouts.items()
        ]

    def _bind(self, values: Values, results: Sequence[Any]) -> None:
        for kind, result in zip(self._kinds, results, strict=True):
            pairs = [(kind, result)]
            if isinstance(kind, graph.TensorType):
                pairs = [
                    *zip(kind.strides + kind.shape, result.stride() + result.shape, strict=True)
                ]
            for expected, found in pairs:
                if isinstance(expected, sympy.Eq):  # A boolean is traced as `symbol == 1`.
                    expected, found = expected.lhs, int(found)
                if isinstance(expected, sympy.Symbol) and expected.name in self._binds:
                    values[expected.name] = found

    def _conformed(
        self, result: Tensor | None, kind: graph.TensorType, shape: Any, strides: Any
    ) -> Tensor:
        if result is None:  # Some backward operators are traced with results that nobody asked for.
            return torch.zeros((), dtype=kind.dtype, device=kind.device).expand(shape)
        if result.shape != shape or result.dtype != kind.dtype:
            raise WeftError(
                f"{self._name} returned {graph.TensorType.of(result)}, but its fake implementation "
                f"promised {kind}. Correct the function given to register_fake."
            )
        return with_strides(result, strides)


def with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The tensor, or a copy, whose memory holds its plain values at these strides."""
    actual = tensor.stride()
    is_laid_out = actual == strides or all(
        n <= 1 or s == t for n, s, t in zip(tensor.shape, actual, strides, strict=True)
    )
    if is_laid_out and not (tensor.is_neg() or tensor._is_zerotensor()):
        return tensor if actual == strides else tensor.as_strided(tensor.shape, strides)
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[distinct].copy_(tensor[distinct])
    return copy
