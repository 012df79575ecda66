"""Takes the calls of modules and optimizers on the instance: a mode sees only operators."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchweft.compat import attributes, private
from torchweft.core.interrupts import PostponedInterrupts
from torchweft.frontend.tape import modules, optimizers
from torchweft.frontend.tape.entries import Key, Outcome
from torchweft.frontend.tape.modes import HOOKS, Modes
from torchweft.frontend.tape.observation import HEAVY, require_deferrable
from torchweft.frontend.tape.operands import Obstacle, StateKinds, are_private, is_exposed
from torchweft.frontend.tape.session import Session
from torchweft.frontend.tape.tape import UNKNOWN


class Override:
    """Attributes of one object that stand in front of its class's for a while."""

    def __init__(self, owner: Any, methods: dict[str, Callable[..., Any]]) -> None:
        self.owner, self._methods = weakref.ref(owner), methods
        self.hidden: dict[str, Any] = {}

    def install(self) -> None:
        attributes = vars(self.owner())
        if not attributes.keys().isdisjoint(self._methods):
            self.hidden = {name: attributes[name] for name in self._methods if name in attributes}
        attributes.update(self._methods)

    def remove(self) -> None:
        attributes = getattr(self.owner(), "__dict__", {})
        for name, method in self._methods.items():
            if attributes.get(name) is method:
                if name in self.hidden:
                    attributes[name] = self.hidden[name]
                else:
                    del attributes[name]
        self.hidden = {}


class ModuleOverride(Override):
    def __init__(self, session: Session, module: nn.Module) -> None:
        super().__init__(module, {attributes.MODULE_OVERRIDE: self._call})
        self._session, self._watched = session, modules.WatchedModule(module)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        session, watched = self._session, self._watched
        if not kwargs and session.is_listening and not private.has_global_module_hooks():
            result = session.outside_the_mode(self._as_one_entry, args)
            if result is not UNKNOWN:
                return result
        call = self.hidden.get(attributes.MODULE_OVERRIDE)
        return (call or attributes.plain_call_of(watched.module))(*args, **kwargs)

    def _as_one_entry(self, args: tuple[Any, ...]) -> Any:
        session, watched = self._session, self._watched
        if not (tensors := watched.tensors()) or (watched.has_dropout and session.eager_random):
            return UNKNOWN
        try:
            if session.has_reducer or (modes := session.modes())[HOOKS] is not None:
                return UNKNOWN
            slots = session.tape.slots
            slots.begin_call(session.tape.last.end)
            template = (list, *slots.of_state(tensors, watched.kinds)), *slots.template(args)
            key = watched.blueprint, modes, template, (), tuple(slots.kinds)
            if (result := session.follow(key)) is UNKNOWN and not session.begins_anew(key):
                return session.record(key, watched.blueprint, (tensors, *args), {})
            return result
        except Obstacle:
            return UNKNOWN


class OptimizerOverride(Override):
    def __init__(self, session: Session, optimizer: Optimizer) -> None:
        step = functools.update_wrapper(functools.partial(self._step), type(optimizer).step)
        del step.__wrapped__
        vars(step)[attributes.SEEN_BY_SCHEDULER] = True  # Or a new one would wrap the class's.
        methods = {"step": step}
        self._is_stock = optimizers.is_stock(optimizer)
        super().__init__(optimizer, methods | ({"zero_grad": self._zero} if self._is_stock else {}))
        self._session, self._kinds, self._describe = session, StateKinds(), optimizers.Describer()

    def _plain(self, name: str) -> Any:
        optimizer = self.owner()
        return self.hidden.get(name) or getattr(type(optimizer), name).__get__(optimizer)

    def _zero(self, set_to_none: bool = True) -> None:
        if not set_to_none or "zero_grad" in self.hidden or not self._session.takes_updates:
            return self._plain("zero_grad")(set_to_none)
        with self._session.lock, private.disable_functions():
            for group in self.owner().param_groups:  # type: ignore[union-attr]
                for parameter in group["params"]:
                    parameter.grad = None

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        session, optimizer = self._session, self.owner()
        assert optimizer is not None
        vars(optimizer)[attributes.HAS_STEPPED] = True
        wrapper = self.hidden.get("step")
        if not session.takes_updates:
            return self._plain("step")(*args, **kwargs)
        if (
            not self._is_stock
            or "found_inf" in vars(optimizer)  # A GradScaler leaves it to the fused operator.
            or not (wrapper is None or private.is_schedulers_wrapper(wrapper))
        ):
            with session.updating():
                return self._plain("step")(*args, **kwargs)
        if private.optimizer_hook_count(optimizer) > len(session.own_hooks):
            return Optimizer.profile_hook_step(self._update)(optimizer, *args, **kwargs)
        loss = self._update(optimizer, *args, **kwargs)
        for hook in session.own_hooks:
            hook(optimizer)
        return loss

    def _update(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._session.outside_the_mode(self._as_one_entry, optimizer)
        return loss

    def _as_one_entry(self, optimizer: Optimizer) -> None:
        session = self._session
        try:
            modes = False, *session.modes()[1:]
            if session.follow(key := self._key(optimizer, modes)) is UNKNOWN:
                session.start_recording(key)
                self._record(optimizer, modes)
        except Obstacle as obstacle:
            session.cut(cause := f"the optimizer's step runs in PyTorch: {obstacle}")
            session.list_cut(cause)
            _step_now(optimizer)
        session.watch_for_threads()
        weights = self._describe.parameters
        if session.tape.entries and not are_private(weights) and any(map(is_exposed, weights)):
            session.cut("a weight shares its memory with NumPy or a file")

    def _record(self, optimizer: Optimizer, modes: Modes) -> None:
        """It is described after it has run, with the state that a first step makes."""
        session, tape = self._session, self._session.tape
        _step_now(optimizer)
        try:
            key = self._key(optimizer, modes)
            update, (_, *slots) = key[0], key[2][1]
            require_deferrable(update, (), [*map(tape.slots.at, slots)])
        except Obstacle as obstacle:
            return session.cut(f"the optimizer's step runs in PyTorch: {obstacle}")
        written = (n for n in update.written(slots) if not tape.slots.is_result(tape.slots.at(n)))
        session.add(key, Outcome(writes=tuple(written), work=HEAVY if slots else 0))

    def _key(self, optimizer: Optimizer, modes: Any) -> Key:
        tape = self._session.tape
        update, numbers, tensors = self._describe(optimizer)
        tape.slots.begin_call(tape.last.end)
        tape.slots.numbers = numbers
        template = (
            (list, *[float] * len(numbers)),
            (list, *tape.slots.of_state(tensors, self._kinds)),
        )
        return update, modes, template, (), tuple(tape.slots.kinds)


def _step_now(optimizer: Optimizer) -> None:
    with PostponedInterrupts(), private.without_function_modes():
        private.unhooked_step(type(optimizer))(optimizer)
