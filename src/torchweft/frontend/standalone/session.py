"""The session of a dry run. It puts every call on one tape, or refuses the step."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map

from torchweft.core.options import Options, TapeOptions
from torchweft.core.records import Remark
from torchweft.frontend.origins import remark_here
from torchweft.frontend.recorder import tensors_in
from torchweft.frontend.standalone.numbers import BRANCHES, Arithmetic, StandIn, value_of
from torchweft.frontend.standalone.returns import is_only_returned
from torchweft.frontend.tape import functions, modules
from torchweft.frontend.tape.entries import Entry, Key, Outcome
from torchweft.frontend.tape.handlers import HANDLERS
from torchweft.frontend.tape.operands import Slots
from torchweft.frontend.tape.overrides import ModuleOverride, OptimizerOverride, Override
from torchweft.frontend.tape.scalars import C_TYPES
from torchweft.frontend.tape.session import Args, Kwargs, Session

ONLY_RETURNED = (
    "a saved step can only return `float` or `int` of a tensor, as it is. "
    "Use `item()`, or compute on the tensor"
)


class DrySession(Session):
    """Unless it `follows` numbers, the step's Python sees plain ones, as it does when live."""

    def __init__(self, options: Options, follows: bool) -> None:
        own = {Tensor.item: _item, torch.tensor: _literal, Tensor.new_tensor: _literal}
        own |= dict.fromkeys((Tensor.__bool__, Tensor.__index__), _choice)
        own |= dict.fromkeys((Tensor.__float__, Tensor.__int__), _conversion)
        own |= dict.fromkeys((torch.sym_max, torch.sym_min, torch.sym_float), _on_numbers)
        if torch.compiler.is_compiling():  # A distribution's check of its arguments is left out.
            own[torch._is_all_true] = lambda *_: True
        super().__init__(options, TapeOptions(), {**HANDLERS, **own})  # type: ignore[dict-item]
        self.defers_everything, self.follows = True, follows
        self.arithmetic = Arithmetic()
        self.tape.slots = self.slots = _Slots()
        self.stand_ins: dict[tuple[Entry, int], StandIn] = {}
        """By their place among the numbers of an entry."""
        self.reads: list[tuple[StandIn, Tensor]] = []
        self.converted: dict[int, tuple[StandIn, str]] = {}
        """By the `id` of what `float` or `int` of a tensor gave, its stand-in and its line."""
        self.literals: dict[int, tuple[Tensor, Tensor, StandIn | None]] = {}
        """By `id`, what `torch.tensor` made, with a copy of it and the number that it holds."""
        self.added: set[Entry] = set()
        """The entries that the step itself did not make."""
        self.would_be_cut = self._has_read = False
        self._random_state = torch.get_rng_state()

    def run(self, call: Callable[[], Any], owners: Sequence[Any]) -> Any:
        roots = (owner for owner in owners if isinstance(owner, nn.Module))
        stock = {id(x): x for root in roots for x in modules.outermost_stock(root)}
        optimizers = {id(x): x for x in owners if isinstance(x, Optimizer)}
        overrides: list[Override] = [ModuleOverride(self, module) for module in stock.values()]
        overrides += (_OptimizerOverride(self, optimizer) for optimizer in optimizers.values())
        try:
            for override in overrides:
                override.install()
            with self:
                result = call()
                if self.follows and not self.tape.entries:  # Its numbers need a program too.
                    torch.empty(0)
                    self.added.add(self.tape.last)
            self.outside_the_mode(self._require_same_generator)
        finally:
            for override in overrides:
                override.remove()
            if self.arithmetic.refusal:
                raise self.arithmetic.refusal
        return result

    def record(self, key: Key, func: Any, args: Args, kwargs: Kwargs) -> Any:
        self._require_same_generator()
        if self.slots.stand_ins:
            args, kwargs = map_aggregate((args, dict(kwargs)), value_of)
        result = super().record(key, func, args, kwargs)
        self._random_state = torch.get_rng_state()
        return result

    def _require_same_generator(self) -> None:
        if not torch.equal(self._random_state, torch.get_rng_state()):
            self.arithmetic.refuse("the generator has been seeded or set. Do that outside the step")

    def add(self, key: Key, outcome: Outcome) -> None:
        super().add(key, outcome)
        self.stand_ins |= {(self.tape.last, n): x for n, x in self.slots.stand_ins.items()}
        self.would_be_cut |= self._has_read

    def read(self, tensor: Tensor) -> StandIn:
        """An input that the tape has not written can be read before the program runs."""
        value = tensor.item()
        is_late = self.slots.is_result(tensor) or self.tape.will_write(tensor)
        is_late |= id(tensor) in self.literals
        if is_late and self.follows:  # The step may yet write to it.
            with torch.no_grad():
                tensor = self.defer(Tensor.clone, (tensor,), {})
            self.added.add(self.tape.last)
        self._has_read |= is_late
        self.reads.append((self.arithmetic.input(value, "the value of a tensor", is_late), tensor))
        return self.reads[-1][0]

    def in_pytorch(
        self, func: Any, args: Args, kwargs: Kwargs, cause: str, exposes: bool = False
    ) -> Any:
        """A call that has nothing to do with tensors, such as `torch.device`, may run."""
        if tensors_in((args, kwargs)) or tensors_in(result := func(*args, **kwargs)):
            self.cut(cause)
        return result

    def _clear_way(self, operands: Sequence[Tensor], written: Sequence[Tensor], cause: str) -> None:
        if operands:
            self.cut(cause)

    def cut_behind(self, cause: str) -> None:
        self.cut(cause)

    def cut(
        self, cause: str | Remark | None, may_compile: bool = True, ends: bool = False
    ) -> NoReturn:
        text = cause.text if isinstance(cause, Remark) else cause
        self.arithmetic.refuse(f"a saved step is one program, but here {text}")


class _Slots(Slots):
    def begin_call(self, count: int) -> None:
        super().begin_call(count)
        self.stand_ins: dict[int, StandIn] = {}

    def _unusual(self, value: Any) -> Any:
        if not isinstance(value, StandIn):
            return super()._unusual(value)
        if value.is_late:
            value.arithmetic.refuse(
                "an operator takes a number that was read from a tensor. Give it the tensor"
            )
        if isinstance(value, bool) or not math.isfinite(value.value):
            return self.template([value.assumed()])[0]
        self.stand_ins[len(self.numbers)] = value
        self.numbers.append(value.value)
        return type(value.value)

    def _steadied(self, tensor: Tensor) -> Tensor:
        """Nothing is put off, and the writer must know each input for what it is."""
        return tensor


class _OptimizerOverride(OptimizerOverride):
    """A stock optimizer steps with plain settings. The program does its arithmetic."""

    _session: DrySession

    def _as_one_entry(self, optimizer: Optimizer) -> None:
        session, groups = self._session, optimizer.param_groups
        settings = [{name: g[name] for name in optimizer.defaults if name in g} for g in groups]
        try:
            for group, own in zip(groups, settings, strict=True):
                group.update(tree_map(_setting, own))
            session.tape.start_recording()
            self._record(optimizer, (False, *session.modes()[1:]))
        finally:
            for group, own in zip(groups, settings, strict=True):
                group.update(own)
        entry, place = session.tape.last, 0
        pairs = (
            pair
            for (marks, _), own in zip(entry.func.groups, settings, strict=True)
            for name, mark in marks
            for pair in zip(tree_leaves(mark), tree_leaves(own.get(name)), strict=True)
        )
        for mark, value in pairs:
            is_input = type(mark) is str and not isinstance(value, str | Tensor)
            if isinstance(value, StandIn) and is_input and not value.is_late:
                session.stand_ins[entry, place] = value
            elif isinstance(value, StandIn):
                value.assumed()
            place += is_input


def _setting(value: Any) -> Any:
    return value.setting if isinstance(value, StandIn) else value


def _item(session: DrySession, func: Any, args: Args, kwargs: Kwargs) -> Any:
    number = session.read(args[0])
    return number if session.follows else number.value


def _choice(session: DrySession, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if (number := session.read(args[0])).is_late:
        session.arithmetic.refuse(BRANCHES)
    number.assumed()
    return func(*args)


def _conversion(session: DrySession, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """It gives a value that no bound lets through, which the result must hold as it is."""
    number, arithmetic = session.read(args[0]), session.arithmetic
    is_returned = is_only_returned(sys._getframe(), DrySession.run.__code__)
    if not number.is_late and not is_returned:
        number.assumed(is_branch=False)
        return func(*args)
    if not is_returned:
        arithmetic.refuse(ONLY_RETURNED)
    kind = float if func is Tensor.__float__ else int
    marker = kind((1 << 1000) * (1 if session.follows else -1))
    number = arithmetic.apply(f"{kind.__name__}({{}})", lambda _: marker, number)
    session.converted[id(number.value)] = number, remark_here("").line
    return number.value


def _literal(session: DrySession, func: Any, args: Args, kwargs: Kwargs) -> Tensor:
    data = args[func is Tensor.new_tensor :], kwargs
    numbers = [x for x in tree_leaves(data) if isinstance(x, StandIn)]
    made = func(*tree_map(value_of, args), **tree_map(value_of, dict(kwargs)))
    is_followed = not numbers or not (made.dim() or numbers[0].is_late or made.dtype not in C_TYPES)
    if tensors_in(data) or made.requires_grad or not is_followed:
        session.arithmetic.refuse(
            f"a saved step cannot repeat this call of `{functions.name_of(func)}`. "
            "Use torch.stack, torch.full, `clone` or `requires_grad_`"
        )
    session.literals[id(made)] = made, made.clone(), numbers[0] if numbers else None
    return made


def _on_numbers(session: DrySession, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not any(isinstance(x, StandIn) for x in args):
        return func(*args)
    return session.arithmetic.apply(
        f"{func.__name__}({', '.join(['{}'] * len(args))})", func, *args
    )
