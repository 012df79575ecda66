"""Traces of Dynamo's graphs in the cache. Each comes with the guards that making it added."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from torchweft.caching.encoding import Line, NoStableName
from torchweft.compat import private
from torchweft.core.graph import TensorType
from torchweft.core.options import Options
from torchweft.frontend.autograd.joint import Argument
from torchweft.frontend.autograd.traced import Traced
from torchweft.frontend.dynamo.interpreter import number_of, user_line
from torchweft.frontend.tracing.keys import trace_key
from torchweft.frontend.tracing.tracer import frozen_type
from torchweft.lowering.sizes import Facts, Sizes


class _Use(NamedTuple):
    position: int


class CachedTrace:
    def __init__(
        self, graph: GraphModule, arguments: Sequence[Argument], options: Options, shape_env: Any
    ) -> None:
        self._env, self._sizes, before = shape_env, Sizes(shape_env), [*shape_env.guards]
        self._guard_count = len(before)

        def describe() -> Any:
            if _depends_on_data(facts := self._sizes.facts()):
                raise NoStableName("it holds a size that depends on data")
            given = [*map(_argument, arguments)]
            return _calls(graph), given, [guard.expr for guard in before], [*facts]

        self._key = trace_key(describe, options, self._sizes)

    def read(self) -> Traced | None:
        """A hit adds its guards to Dynamo's."""
        stored = self._key and self._key.read(lambda stored: self._adopt(*stored))
        return stored[0] if stored else None

    def _adopt(self, traced: Traced, guards: Sequence[Any]) -> bool:
        if not all(map(self._sizes.holds, guards)):
            return False
        self._sizes.guard(guards)
        return _bounds(self._sizes.facts()) == _bounds(traced.facts)  # Not all come from guards.

    def write(self, traced: Traced) -> None:
        if self._key and traced.is_on_host and not _depends_on_data(traced.facts):
            self._key.write((traced, [x.expr for x in self._env.guards[self._guard_count :]]))


def _depends_on_data(facts: Facts) -> bool:
    return any(hint is None for _, _, hint in facts.values())


def _bounds(facts: Facts) -> dict[Any, Any]:
    return {symbol: fact[:2] for symbol, fact in facts.items()}


def _argument(argument: Argument) -> Any:
    if not isinstance(example := argument.example, Tensor):
        return example
    is_plain = type(example) in (Tensor, torch.nn.Parameter, private.FakeTensor)
    is_dense = example.layout is torch.strided and not (example.is_nested or example.is_quantized)
    if not (is_plain and is_dense) or example.is_conj() or example.is_neg():
        raise NoStableName("it holds a tensor that is not plain")
    kind = frozen_type(TensorType.of(example))
    return kind, argument.requires_grad, argument.is_leaf, argument.number


def _calls(module: Any) -> list[Any]:
    if not isinstance(module, GraphModule):
        raise NoStableName(f"it holds a {type(module).__name__} that is not an input")
    uses: Callable[[Node], Any] = {x: _Use(n) for n, x in enumerate(module.graph.nodes)}.__getitem__

    def described(node: Node) -> Any:
        if node.op in ("get_attr", "call_module"):
            target: Any = _calls(getattr(module, str(node.target), None))
        else:
            target = None if node.op == "placeholder" else node.target
        operands, line = map_arg((node.args, node.kwargs), uses), user_line(node)
        return node.op, target, operands, line and Line(line), number_of(node)

    return [*map(described, module.graph.nodes)]
