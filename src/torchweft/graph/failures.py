"""Turns a fault in Weft itself into an error with the node, the line and a script to repeat it."""

from __future__ import annotations

import dataclasses
import functools
import math
import tempfile
import traceback
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import sympy
import torch
from torch.fx import Graph, Node

from torchweft.compat import private
from torchweft.core.errors import InternalError, Untraceable, WeftError
from torchweft.core.graph import operator_name
from torchweft.core.records import GraphRecord
from torchweft.ir.index import Polynomial
from torchweft.lowering.sizes import Sizes, source

P = ParamSpec("P")
R = TypeVar("R")

_PRELUDE = '''\
"""Repeats a failure of Weft on torch {torch}. It holds shapes, and no tensor's values."""

from pkgutil import resolve_name

import torch
from sympy import *
from torch.utils._sympy.functions import *

from torchweft.lowering.sizes import Sizes

graph, nodes = torch.fx.Graph(), {{}}


def add(kind, target, name, args, kwargs, meta):
    nodes[name] = graph.create_node(kind, target, name=name)
    nodes[name].args, nodes[name].kwargs, nodes[name].meta = args, kwargs, meta


'''


def reports_failures(stage: Callable[P, R]) -> Callable[P, R]:
    """For a function of a graph that leaves the graph as it was."""

    @functools.wraps(stage)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return stage(*args, **kwargs)
        except (WeftError, Untraceable, MemoryError, private.GuardOnDataDependentSymNode):
            raise
        except Exception as error:
            with tempfile.NamedTemporaryFile(
                "w", encoding="utf-8", prefix="weft-failure-", suffix=".py", delete=False
            ) as script:
                script.write(_Script().calling(stage, args, kwargs))
            raise InternalError(
                f"Weft failed on {_culprit(error, args[0])}: {error!r}. This is a fault in Weft. "
                f"To go on, run that part outside the compiled code. {script.name} repeats the "
                "failure without your model; please send it with a bug report."
            ) from error

    return run


def _culprit(error: Exception, graph: Any) -> str:
    """The node that the innermost frame with one at hand was working on."""
    for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
        for node in filter(None, map(_node_of, frame.f_locals.values())):
            if node.op == "call_function":
                return f"node {node.name} ({operator_name(node)}) at {node.meta.get('line', '?')}"
    first = next((node for node in graph.nodes if node.op == "call_function"), None)
    return f"the graph that starts at {first.meta.get('line', '?') if first else '?'}"


def _node_of(value: Any) -> Node | None:
    """A node itself, or the one that a stage, a call, a nest or a kernel came from."""
    if type(value).__module__.startswith("torchweft.ir."):
        origin = next(iter(getattr(value, "origins", ())), getattr(value, "origin", value))
        value = getattr(origin, "node", None)
    return value if isinstance(value, Node) else None


class _Script:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._symbols: set[sympy.Symbol] = set()

    def calling(self, stage: Callable[..., Any], args: Any, kwargs: Any) -> str:
        arguments = f"*{self._text(args)}, **{self._text(kwargs)}"
        sizes = next(x for x in (*args, *kwargs.values()) if isinstance(x, Sizes))
        facts = self._text(sizes.facts(self._symbols))
        head = _PRELUDE.format(torch=torch.__version__)
        return head + "\n".join(
            [
                f"sizes = Sizes.knowing({facts})",
                *self._lines,
                f"torch.set_num_threads({torch.get_num_threads()})",
                f"{self._text(stage)}.__wrapped__({arguments})\n",
            ]
        )

    def _text(self, value: Any) -> str:
        """An expression for the value. The user's own operators and objects become names."""
        match value:
            case Graph():
                for node in value.nodes:
                    parts = node.op, node.target, node.name, node.args, node.kwargs, node.meta
                    self._lines.append(f"add({', '.join(map(self._text, parts))})")
                return "graph"
            case Node():
                return f"nodes[{value.name!r}]"
            case Sizes():
                return "sizes"
            case GraphRecord():
                return f"{self._text(GraphRecord)}()"
            case Polynomial():
                return f"sizes.size({self._text(source(value))})"
            case sympy.Basic():
                self._symbols |= value.free_symbols
                return sympy.srepr(value)
            case tuple() | list() | frozenset():
                items = ", ".join(map(self._text, value))
                if isinstance(value, tuple):
                    return f"({items}{',' * (len(value) == 1)})"
                return f"[{items}]" if isinstance(value, list) else f"frozenset([{items}])"
            case Mapping():
                pairs = (f"{self._text(key)}: {self._text(item)}" for key, item in value.items())
                return f"{{{', '.join(pairs)}}}"
            case float() if not math.isfinite(value):
                return f"float('{value}')"
            case torch.device():
                return f"torch.{value!r}"
            case torch.dtype() | torch.layout() | torch.memory_format():
                return str(value)
            case None | bool() | int() | float() | complex() | str():
                return repr(value)
            case private.OpOverload() if value.namespace in ("aten", "prims"):
                return f"torch.ops.{value}"
        if getattr(value, "__module__", "").startswith(("torchweft.", "_operator", "builtins")):
            if callable(value) and hasattr(value, "__qualname__"):
                return f"resolve_name('{value.__module__}:{value.__qualname__}')"
            if dataclasses.is_dataclass(value):
                fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
                return f"{self._text(type(value))}(**{self._text(fields)})"
        return repr(str(value))
