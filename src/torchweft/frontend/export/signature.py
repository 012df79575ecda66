"""How the tensors of a call relate to the flat inputs and outputs of a joint graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from torchweft.compat.pytree import TreeSpec, keystr, tree_flatten_with_path
from torchweft.core.descriptors import Descriptor, Input, Output, Part
from torchweft.core.graph import TensorType
from torchweft.core.symbolic import Values, evaluator, frozen
from torchweft.frontend.tracing import subclasses
from torchweft.frontend.tracing.subclasses import Structure
from torchweft.frontend.tracing.tracer import frozen_type


def parts_of(descriptor: Descriptor, structure: Structure) -> list[Descriptor]:
    """A descriptor for each plain tensor inside the one described."""
    if structure.kind is None:
        return [descriptor]
    return [x for name, inner in structure.inner for x in parts_of(Part(descriptor, name), inner)]


def name_of(descriptor: Any) -> str:
    return getattr(descriptor, "path", None) or descriptor.name


def whole(descriptor: Descriptor) -> Descriptor:
    return whole(descriptor.of) if isinstance(descriptor, Part) else descriptor


def flatten_call(args: Iterable[Any], kwargs: Mapping[str, Any]) -> tuple[dict[Any, Any], TreeSpec]:
    """The leaves of the arguments, by descriptor."""
    leaves, structure = tree_flatten_with_path((list(args), dict(kwargs)))
    roots = "args", "kwargs"
    return {Input(roots[path[0].idx] + keystr(path[1:])): x for path, x in leaves}, structure  # type: ignore[attr-defined]


def flatten_result(result: Any) -> tuple[dict[Descriptor, Any], TreeSpec]:
    leaves, structure = tree_flatten_with_path(result)
    return {Output(keystr(path)): leaf for path, leaf in leaves}, structure


@dataclass(frozen=True)
class TensorSpec:
    """All about a tensor but its values. Symbolic sizes are expressions."""

    structure: Structure
    types: tuple[TensorType, ...]
    """Of its plain parts."""
    outer_layouts: Any
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor, requires_grad: bool) -> TensorSpec:
        types = tuple(frozen_type(TensorType.of(part)) for part in subclasses.parts(tensor))
        layouts = map_aggregate(subclasses.outer_layouts(tensor), frozen)
        return cls(Structure.of(tensor), types, layouts, requires_grad)

    def build(self, plain: Iterable[Tensor], sizes: Values) -> Tensor:
        return self.structure.build(iter(plain), iter(evaluator(self.outer_layouts)(sizes)))

    def empty(self, sizes: Values) -> Tensor:
        return self.build((kind.at(sizes).empty() for kind in self.types), sizes)


@dataclass(frozen=True)
class GraphSignature:
    """What a graph was exported for. An edit of the graph leaves this as it is."""

    arguments: list[Descriptor]
    """The leaves of a call, in the order of `call_structure`."""
    call_structure: TreeSpec
    results: list[Descriptor]
    result_structure: TreeSpec
    inputs: dict[Descriptor, TensorSpec]
    """The tensors: first those that are read from `module`, then those among the arguments."""
    constants: dict[Descriptor, Any]
    """The other arguments."""
    outputs: dict[Descriptor, TensorSpec]
    """The tensors among the results, and the gradients."""
    hints: Values
    """The value of each symbol in the example."""
    guards: list[Any]
    """What the trace assumed of the symbols, besides that none is 0 or 1."""
    limits: list[Any] = field(default_factory=list)
    """What the user declared of them."""
    holds_anyway: Callable[[Any, Any, Values], bool] | None = None
    """Whether the graph is right for the arguments of a call in which one is 0 or 1."""
    module: torch.nn.Module | None = None
    names: dict[Descriptor, list[str]] = field(default_factory=dict)
    """Of each parameter and buffer that is read from `module`. A tied one has several."""
    submodules: dict[str, tuple[torch.nn.Module, dict[str, Any], bool]] = field(
        default_factory=dict
    )
    """By path, each with its children and its `training` flag."""
    is_grad_enabled: bool = True
    unversioned: frozenset[Descriptor] = frozenset()
    """The inputs whose mutation does not show in their version, as through `data`."""


def guards_on(shape_env: Any, hints: Values) -> list[Any]:
    guards = [shape_env.replace(guard.expr) for guard in shape_env.guards]
    return [
        x for x in guards if x is not sympy.true and all(s.name in hints for s in x.free_symbols)
    ]


def hints_of(shape_env: Any, inputs: Iterable[TensorSpec], numbers: Iterable[Any] = ()) -> Values:
    """The example's value of each size, stride and number that is a symbol."""
    layouts = [x for spec in inputs for kind in spec.types for x in kind.shape + kind.strides]
    symbols = [x for x in (*layouts, *numbers) if isinstance(x, sympy.Symbol)]
    return {symbol.name: int(shape_env.backed_var_to_val[symbol]) for symbol in symbols}
