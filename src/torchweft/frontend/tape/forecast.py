"""Formulas for the sizes along a path whose numbers vary, so that new values need no tracing."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from torchweft.caching.encoding import NoStableName
from torchweft.compat import private
from torchweft.core.devices import HOST
from torchweft.core.errors import Untraceable
from torchweft.core.options import Options
from torchweft.core.symbolic import (
    SYMBOLIC_TYPES,
    Values,
    all_of,
    evaluator,
    first_spelling,
    frozen,
)
from torchweft.frontend.tape import gradients, modes
from torchweft.frontend.tape.entries import Entry, Numbers, Sight
from torchweft.frontend.tape.operands import Layout
from torchweft.frontend.tape.scalars import Scalars
from torchweft.frontend.tape.symbols import Pattern, Symbols
from torchweft.frontend.tracing.composites import EagerComposites
from torchweft.frontend.tracing.fake_mode import new_fake_mode
from torchweft.frontend.tracing.keys import trace_key
from torchweft.frontend.tracing.steps import only_shapes
from torchweft.lowering.sizes import Sizes


class _Rule(NamedTuple):
    """An entry's results have these layouts if its numbers fit these and the facts hold."""

    numbers: Numbers
    facts: list[Any]
    layouts: Any


class Forecast:
    """A guide. It follows one sight on fake tensors, whose guards say which others it covers."""

    def __init__(self, sight: Sight) -> None:
        self.entries = sight.entries
        key = trace_key(lambda: _description(sight), Options(), Sizes.knowing({}))
        if not (rules := key and key.read()):
            rules = _traced_rules(sight)
            if key:
                key.write(rules)
        bound = set[str]()
        self._rules = [
            rule
            and (Pattern(rule.numbers, bound).fits, all_of(rule.facts), evaluator(rule.layouts))
            for rule in rules
        ]
        values: Values = {}
        for position, (numbers, seen) in enumerate(zip(sight.numbers, sight.layouts, strict=True)):
            found = self.predict(position, numbers, values)
            if found is None or [shape for shape, _ in found] != [shape for shape, _ in seen]:
                raise Untraceable("PyTorch's formula for a size differs from what it computed")

    def predict(self, position: int, numbers: Numbers, values: Values) -> Sequence[Layout] | None:
        if (rule := self._rules[position]) is None:
            return ()
        fits, holds, layouts = rule
        try:
            return layouts(values) if fits(numbers, values) and holds(values) else None
        except (ArithmeticError, ValueError):
            return None


def _description(sight: Sight) -> list[Any]:
    """All that `_traced_rules` reads. An optimizer's settings decide no size."""
    described = []
    for entry, numbers, seen in zip(sight.entries, sight.numbers, sight.layouts, strict=True):
        tensors: list[Any] = [*entry.kinds, *entry.outcome.results]
        if any(x.device.type != HOST for x in tensors):
            raise NoStableName("it runs on a GPU")
        history = () if entry.is_update else (entry.first_numbers, entry.varying, numbers)
        described.append((entry.key, entry.outcome, history, seen))
    return described


def _traced_rules(sight: Sight) -> list[_Rule | None]:
    scalars, facts, rules = Scalars(), set[Any](), list[_Rule | None]()
    symbols, shapes = Symbols(scalars), _Shapes()
    with (
        warnings.catch_warnings(action="ignore"),  # The sight itself has shown them.
        new_fake_mode(scalars.shape_env),
        private.enable_python_dispatcher(),
        EagerComposites(eager_random=False, scan=only_shapes),
    ):
        for entry, numbers, seen in zip(sight.entries, sight.numbers, sight.layouts, strict=True):
            if entry.is_update:
                shapes.take_inputs(entry, numbers)
                rules.append(None)
                continue
            symbolic = symbols.of(entry, numbers)
            layouts = map_aggregate(shapes.follow(entry, symbolic, seen), frozen)
            new = [fact for fact in scalars.facts() if fact not in facts]
            facts.update(new)
            rules.append(_Rule([*map(first_spelling, symbolic)], new, layouts))
    return rules


class _Shapes:
    """The fake tensor in each slot. No size depends on autograd, so none needs a gradient."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._known: dict[Any, Any] = {}
        """What each call returned, since a model repeats its layers."""

    def take_inputs(self, entry: Entry, numbers: Numbers) -> None:
        for slot, kind, layout in zip(
            entry.inputs, entry.kinds, entry.layouts(numbers), strict=True
        ):
            self._tensors[slot] = torch.empty_strided(*layout, dtype=kind.dtype, device=kind.device)

    def follow(self, entry: Entry, numbers: Numbers, seen: Sequence[Layout]) -> list[Layout]:
        tensors = self._tensors
        self.take_inputs(entry, numbers)
        args, kwargs = entry.arguments(tensors, numbers)
        spelt: list[Any] = []
        call = entry.func, entry.modes[:-1], repr(map_aggregate((args, kwargs), _Speller(spelt)))
        if not any(isinstance(number, SYMBOLIC_TYPES) for number in spelt):
            for slot, kind, layout in zip(entry.results, entry.outcome.results, seen, strict=True):
                tensors[slot] = torch.empty_strided(*layout, dtype=kind.dtype, device=kind.device)
        else:
            if call not in self._known:
                with modes.applied(entry.modes), torch.no_grad():
                    self._known[call] = _shaped(entry.func, args, kwargs)
            entry.store(self._known[call], tensors)
        return [(tuple(tensors[slot].shape), tensors[slot].stride()) for slot in entry.results]


def _shaped(func: Any, args: Any, kwargs: Any) -> Any:
    if func is gradients.of_leaves or func is gradients.of_inputs:
        return [torch.empty_like(x) for x in args[2]]
    if func is Tensor.requires_grad_:
        return args[0]
    return func(*args, **kwargs)


class _Speller:
    def __init__(self, numbers: list[Any]) -> None:
        self._numbers = numbers

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            self._numbers.append(value)
            return first_spelling(value)
        return [*map(self, (*value.shape, *value.stride())), value.dtype, value.device]
