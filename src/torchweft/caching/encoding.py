"""Graphs, and the values round them, as JSON that is the same in every process.

A number, a string or None stands for itself, and anything else is a list that starts with a tag.
Types, operators and expressions recur, so each is written once, in a table. The user's lines are
numbered in the order that they appear, so a program that only moves in its file encodes the same.
Decoding builds containers, small tensors, Weft's own dataclasses and sympy's expressions.
"""

from __future__ import annotations

import base64
import dataclasses
import enum
import functools
import json
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchweft.compat.nodes import new_node
from torchweft.compat.private import OpOverload
from torchweft.core.graph import TensorType
from torchweft.core.records import Remark
from torchweft.core.symbolic import SYMBOLIC_TYPES, frozen
from torchweft.ir.index import Polynomial
from torchweft.ir.plan import Constant
from torchweft.runtime import operators

_PLAIN = frozenset((type(None), bool, int, float, str))
_RECURRING = (Graph, TensorType, OpOverload, sympy.Basic, torch.dtype, torch.device)
_OTHERS_NAMES = ("builtins:object", "_operator:getitem")
_LARGEST_LITERAL = 1 << 16


class NoStableName(Exception):
    """A value has no encoding that would mean the same in another process. The text says why."""


class Line(str):
    """A line of the user's, written `path:number`."""


class Encoder:
    def __init__(self, lines: Iterable[str] = ()) -> None:
        self.lines = {line: n for n, line in enumerate(lines)}
        self.expressions: list[sympy.Basic] = []
        """Each that it has met, and each part of those."""
        self.table: list[Any] = []
        self._recurring: dict[Any, list[Any]] = {}
        self._nodes: dict[Node, int] = {}
        """Those of the graph that it is in."""

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is tuple:
            return ["tuple", *map(self, value)]
        if kind is Node and value in self._nodes:
            return ["node", self._nodes[value]]
        if not isinstance(value, _RECURRING):
            return self._composite(value)
        if (known := self._recurring.get((kind, value))) is None:
            self.table.append(self._composite(value))
            known = self._recurring[kind, value] = ["table", len(self.table) - 1]
        return known

    def _composite(self, value: Any) -> Any:
        match value:
            case dict():
                return ["dict", *map(self, value), *map(self, value.values())]
            case Line():
                return ["line", self.lines.setdefault(value, len(self.lines))]
            case list():
                return ["list", *map(self, value)]
            case torch.Size():
                return self(tuple(value))
            case set() | frozenset():
                return [type(value).__name__, *sorted(map(self, value), key=json.dumps)]
            case slice():
                return ["slice", *map(self, (value.start, value.stop, value.step))]
            case bytes():
                return ["bytes", base64.b64encode(value).decode()]
            case Graph():
                outer, self._nodes = self._nodes, {}
                nodes, self._nodes = [*map(self._node, value.nodes)], outer
                return ["graph", *nodes]
            case Remark():
                return ["new", self(Remark), self(Line(value.line)), value.text]
            case Tensor() if _is_literal(value):
                return ["tensor", *map(self, (value.tolist(), value.dtype, value.shape))]
            case sympy.Basic():
                self.expressions.append(value)
                return self._expression(value)
            case Polynomial():
                return ["polynomial", self(value.terms)]
            case functools.partial():
                return ["partial", self(value.keywords), self(value.func), *map(self, value.args)]
            case enum.Enum():
                return ["new", self(type(value)), self(value.value)]
            case OpOverload() if name := operators.name_of(value):
                return ["operator", name]
            case tuple() if hasattr(value, "_fields"):
                return ["new", self(type(value)), *map(self, value)]
        if isinstance(value, SYMBOLIC_TYPES):
            return self(frozen(value))
        if constant := operators.as_constant(value):
            return ["constant", constant.kind, constant.text]
        if dataclasses.is_dataclass(type(value)):
            fields = (getattr(value, x.name) for x in dataclasses.fields(value) if x.init)
            return ["new", self(type(value)), *map(self, fields)]
        return self._other(value)

    def _other(self, value: Any) -> Any:
        name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
        if value is None or _named(name) is not value:
            raise NoStableName(f"it holds a {type(value).__name__} ({name})")
        return ["name", name]

    def _node(self, node: Node) -> list[Any]:
        meta = node.meta | {"line": Line(node.meta["line"])} if "line" in node.meta else node.meta
        parts = [node.op, node.name, *map(self, (node.target, node.args, node.kwargs, meta))]
        self._nodes[node] = len(self._nodes)
        return parts

    def _expression(self, expr: sympy.Basic) -> list[Any]:
        if type(expr) is sympy.Symbol:
            return ["symbol", expr.name, sorted(expr.assumptions0.items())]
        if isinstance(expr, sympy.Rational):
            return ["new", self(sympy.Rational), expr.p, expr.q]
        if isinstance(expr, sympy.Float):
            return ["new", self(sympy.Float), float(expr)]
        if expr.is_Symbol:
            raise NoStableName(f"it holds the symbol {expr}")
        return ["new", self(type(expr)), *map(self, expr.args)]


def _is_literal(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
    is_dense = is_plain and tensor.stride() == torch.empty(tensor.shape, device="meta").stride()
    return is_dense and tensor.numel() <= _LARGEST_LITERAL


def _literal(values: Any, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").reshape(shape)


def _named(name: str) -> Any:
    """One of Weft's functions or classes, or a class of expressions. Otherwise None."""
    module, _, path = name.partition(":")
    try:
        found = operator.attrgetter(path)(sys.modules[module])
    except (KeyError, AttributeError):
        return None
    is_expression = isinstance(found, type) and issubclass(found, sympy.Basic)
    is_ours = str(getattr(found, "__module__", "")).startswith("torchweft.")
    return found if is_ours or is_expression or name in _OTHERS_NAMES else None


_BUILDERS: Mapping[str, Callable[..., Any]] = MappingProxyType(
    {
        "tuple": lambda *items: items,
        "list": lambda *items: [*items],
        "set": lambda *items: {*items},
        "frozenset": lambda *items: frozenset(items),
        "dict": lambda *items: dict(zip(items, items[len(items) // 2 :], strict=False)),
        "slice": slice,
        "bytes": base64.b64decode,
        "tensor": _literal,
        "polynomial": Polynomial,
        "partial": lambda keywords, func, *args: functools.partial(func, *args, **keywords),
        "operator": operators.find,
        "constant": lambda *fields: operators.value_of(Constant(*fields)),
        "name": _named,
        "new": operator.call,
    }
)


class Decoder:
    """Takes an encoder's `table`, and the lines that its numbered ones now stand for."""

    def __init__(self, table: Sequence[Any], lines: Sequence[str]) -> None:
        self._nodes: list[Node] = []
        self._numbered: dict[str, Any] = {"table": [], "line": lines, "node": self._nodes}
        for item in table:
            self._numbered["table"].append(self(item))

    def __call__(self, encoded: Any) -> Any:
        if type(encoded) is not list:
            return encoded
        tag, *items = encoded
        if tag in self._numbered:
            return self._numbered[tag][items[0]]
        if tag == "symbol":
            return sympy.Symbol(items[0], **dict(items[1]))
        return self._graph(items) if tag == "graph" else _BUILDERS[tag](*map(self, items))

    def _graph(self, nodes: Sequence[Any]) -> Graph:
        graph = Graph()
        self._nodes.clear()  # A graph inside this one is in the table, and so is done already.
        for op, name, *parts in nodes:
            target, args, kwargs, meta = map(self, parts)
            self._nodes.append(new_node(graph, op, target, name, args, kwargs, meta))
        return graph
