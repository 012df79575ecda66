"""Gives eager the random numbers that Weft's kernels drew, so that dropout can be compared."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from torchweft.compat import private, schemas
from torchweft.compat.attributes import schema_of
from torchweft.core import graph as aten_graph
from torchweft.core import randomness
from torchweft.core.listening import listening
from torchweft.core.symbolic import SEED, Values, evaluator
from torchweft.frontend.origins import user_line
from torchweft.frontend.tracing.python import GeneratorListener
from torchweft.lowering.decompositions import RANDOM_DECOMPOSITIONS
from torchweft.report.check.references import uniform

aten = torch.ops.aten


@dataclass(frozen=True)
class _Stream:
    size: int
    is_dropout: bool
    """Weft's dropout keeps the high numbers, and the `bernoulli_` in eager's the low ones."""


class Draws:
    """The streams of each seed, in the order in which programs drew the seeds."""

    def __init__(self, lines: Collection[str] | None = None) -> None:
        self.lines = lines
        """Where a step's programs draw. PyTorch may draw elsewhere, in the middle of one."""
        self.end: randomness.RandomState | None = None
        """The generators' states after the call."""
        self.devices: dict[int, str] = {}
        """The one whose generator gave each seed."""
        self.seeds: dict[int, dict[int, _Stream]] = {}
        self.is_in_eagers_order = True

    def note(self, graph: Graph, values: Values) -> None:
        if SEED.name in values:
            streams = dict(_streams(graph, values))
            known = self.seeds.setdefault(values[SEED.name], streams)
            self.devices.setdefault(values[SEED.name], aten_graph.drawing_device(graph))
            self.is_in_eagers_order &= streams.keys() <= known.keys()


def _is_dropout(numbers: Node) -> bool:
    """Where rows are skipped, the numbers are gathered before they are compared."""
    return any(
        _is_dropout(user)
        if user.target is aten_graph.take_rows or aten_graph.is_view(user)
        else user.target is aten.ge.Scalar
        for user in numbers.users
    )


def _streams(graph: Graph, values: Values, trips: int = 1) -> Iterator[tuple[int, _Stream]]:
    node: Any
    for node in graph.find_nodes(op="call_function", target=aten_graph.uniform):
        stream = _Stream(math.prod(evaluator(node.args[1])(values)), _is_dropout(node))
        first = evaluator(node.args[0])(values)
        yield from ((first + trip * sum(node.args[3:]), stream) for trip in range(trips))
    for node in graph.find_nodes(op="call_function", target=aten_graph.scan):
        yield from _streams(node.args[0].graph, values, evaluator(node.args[1])(values))
    for node in graph.find_nodes(op="call_function", target=aten_graph.attention):
        q, k, _, _, how, *_ = node.args
        scores = *q.meta["type"].shape[:-1], k.meta["type"].shape[-2]
        if how.drop:
            yield evaluator(how.stream)(values), _Stream(math.prod(evaluator(scores)(values)), True)


class Replay(private.DispatchMode):
    """A program begins where the generator's next number is its seed, and ends with its streams."""

    def __init__(self, draws: Draws) -> None:
        super().__init__()
        self._seeds = [(0, {-1: _Stream(0, False)}), *draws.seeds.items()]
        self._program = self._stream = 0
        self._draws, self._is_in_step = draws, draws.is_in_eagers_order

    @property
    def has_matched(self) -> bool:
        return self._is_in_step and self._program == len(self._seeds) - 1 and self._is_spent

    @property
    def _is_spent(self) -> bool:
        return self._stream > max(self._seeds[self._program][1], default=0)

    @contextlib.contextmanager
    def winding_with_the_generator(self) -> Iterator[None]:
        """A checkpoint restores the generator's state to draw the same numbers again."""

        def go_back(position: tuple[int, int]) -> None:
            self._program, self._stream = position

        listener = GeneratorListener(lambda state: (self._program, self._stream), go_back)
        with (
            listening(listener if self._draws.seeds else None),
            torch.autograd.set_multithreading_enabled(False),  # It hears only this thread.
        ):
            yield
        if self._draws.lines is not None and self._draws.end is not None:
            self._is_in_step &= not randomness.moved_since(self._draws.end)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and (
            self._draws.lines is None or user_line(sys._getframe()) in self._draws.lines
        ):
            self._begin_next_program()
            result = NotImplemented if self._is_spent else self._as_weft(op, args, kwargs)
            if result is not NotImplemented:
                return result
        return op(*args, **kwargs)

    def _begin_next_program(self) -> None:
        if self._is_spent and self._program + 1 < len(self._seeds):
            state, seed = randomness.random_state(), self._seeds[self._program + 1][0]
            if randomness.draw_seed(self._draws.devices[seed]) == seed:
                self._program, self._stream = self._program + 1, 0
            else:
                randomness.restore(state)

    def _as_weft(self, op: Any, args: Any, kwargs: Any) -> Any:
        seed, streams = self._seeds[self._program]
        stream = streams.get(self._stream)  # There is none for numbers that nothing uses.
        if op is aten.rand.default:
            if (kwargs.get("dtype") or torch.get_default_dtype()) is not torch.float32:
                return NotImplemented
            self._is_in_step &= stream is None or stream.size == math.prod(args[0])
            self._stream += 1
            return uniform(seed, self._stream - 1, args[0], kwargs.get("device") or "cpu")
        is_in_place = schema_of(op).is_mutable
        rule = RANDOM_DECOMPOSITIONS.get(schemas.functional_variant(op) if is_in_place else op)
        with self:
            if op is aten.bernoulli_.float and stream and stream.is_dropout:
                mask, keep = args[0], schemas.by_name(op, args, kwargs).get("p", 0.5)
                unit = torch.rand(mask.shape, dtype=torch.float32, device=mask.device)
                return mask.copy_(unit >= 1 - keep)
            result = rule(*args, **kwargs) if rule else NotImplemented
        return args[0].copy_(result) if is_in_place and result is not NotImplemented else result
