"""Finds the steps of a loop that somebody else owns, and defers their tensor work.

Nothing is installed but a hook until an optimizer first steps, so building models and preparing
data run as ever. From then on, a step is whatever comes before the next optimizer's step.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch.nn import Parameter
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchweft.compat import private
from torchweft.core.options import Options, TapeOptions
from torchweft.frontend.origins import warn_user
from torchweft.frontend.tape import gradients, pending
from torchweft.frontend.tape.entries import Entry, Key
from torchweft.frontend.tape.handlers import HANDLERS
from torchweft.frontend.tape.modes import GRAD
from torchweft.frontend.tape.operands import History, Kind, slots_in
from torchweft.frontend.tape.overrides import OptimizerOverride
from torchweft.frontend.tape.precision import autocasting
from torchweft.frontend.tape.session import Args, Session


class _LoopSession(Session):
    """With no function round the step, it must see for itself where one program should end."""

    is_one_call = False

    def __init__(self, options: Options, tape_options: TapeOptions) -> None:
        super().__init__(options, tape_options, HANDLERS)
        self._accumulates = False
        self._inferences: set[Hashable] = set()
        """The uses of weights without gradients in this step that could have begun a tape."""
        self._inferences_after: dict[int, set[Hashable]] = {}
        """By optimizer, those of the step that last came after its own."""
        self._optimizer = 0

    def wants_inference(self, func: Any, args: Args) -> bool:
        """A teacher is part of every step. An evaluation is too short to repay its compilation."""
        self._inferences.add(use := (func, *(id(x) for x in args if isinstance(x, Parameter))))
        return use in self._inferences_after.get(self._optimizer, ())

    def after_backward(self, accumulates: bool) -> None:
        """Cut here, every batch of an accumulation is the same program."""
        self._accumulates |= accumulates
        if self._accumulates:
            self.cut(None)

    def after_update(self, optimizer: Optimizer) -> None:
        self._inferences_after[self._optimizer] = self._inferences
        self._optimizer, self._inferences = id(optimizer), set()
        try:
            self.finish()
            self.judge_step(id(optimizer))
        finally:
            self.begin_step()

    def begins_anew(self, key: Key) -> bool:
        entries = self.tape.entries
        if entries and (
            self._starts_a_forward(key, entries) or self._starts_again(key, entries[0])
        ):
            self.cut(None)
            return True
        return super().begins_anew(key)

    def _starts_a_forward(self, key: Key, entries: list[Entry]) -> bool:
        """Of the next batch, or of training after an evaluation."""
        func, modes = key[:2]
        if not modes[GRAD] or func in (gradients.of_leaves, gradients.of_inputs):
            return False
        if not self.tape.leaves or not any(entry.is_differentiable for entry in entries):
            kinds = map(Kind._make, key[4])
            trains = any(kind.requires_grad and kind.history is History.NONE for kind in kinds)
            return trains and not any(entry.modes[GRAD] for entry in entries)
        if self._repeats(key, entries[0]) and any(x.func is gradients.of_leaves for x in entries):
            self._accumulates = True
            return True
        return False

    def _starts_again(self, key: Key, first: Entry) -> bool:
        """The next batch of an evaluation."""
        return not key[1][GRAD] and not first.modes[GRAD] and self._repeats(key, first)

    @staticmethod
    def _repeats(key: Key, first: Entry) -> bool:
        """Whether the call uses the tape's first weights as the tape's first call did."""
        pairs = zip(first.inputs, first.kinds, strict=True)
        weights = {slot for slot, kind in pairs if issubclass(kind.cls, Parameter)}
        return key[0] == first.func and bool(weights) and weights.issubset(slots_in(key[2]))


class Training:
    """A context manager. It is entered once, and afterwards serves `explain`."""

    def __init__(self, options: Options, tape_options: TapeOptions) -> None:
        self._options, self._session = options, _LoopSession(options, tape_options)
        self._overrides = weakref.WeakKeyDictionary[Optimizer, OptimizerOverride]()
        self._thread: int | None = None
        self._installed: contextlib.ExitStack | None = None
        self._stack = contextlib.ExitStack()
        self._cause = "no torch.optim.Optimizer took a step on this thread"
        self._is_wanted = self._warns = True

    def __enter__(self) -> Training:
        if self._thread is not None:
            raise RuntimeError("This training() has been entered before. Call training() again.")
        self._thread = threading.get_ident()
        self._session.own_hooks = (self._has_stepped,)
        self._stack.enter_context(register_optimizer_step_post_hook(self._has_stepped))
        if dtype := self._options.autocast_type:
            self._stack.enter_context(autocasting(dtype, _has_weights))
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        pending.annotate(error)
        with self._stack:
            self._uninstall()
        if (
            kind is None
            and self._is_wanted
            and self._warns
            and not self._session.paths.compilations
        ):
            warn_user(f"Weft compiled nothing: {self._why_nothing()}.")

    def _why_nothing(self) -> str:
        cut = next(iter(self._session.cuts), None)
        return f"{cut.line}: {cut.text}" if cut else self._cause

    def _has_stepped(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        session = self._session
        if private.current_autograd_node() is not None:
            self._cause = "the optimizers step inside the backward. Step them after it"
            return
        if not self._is_wanted:
            return
        if self._installed is None:
            if private.has_function_mode(Session):  # Another has the step, and will report on it.
                self._is_wanted = False
                return
            self._install()
        else:
            session.after_update(optimizer)
            if session.has_given_up:
                self._is_wanted = False
                return self._uninstall()
            self._listen(not (session.ledger.is_mostly_python or session.ledger.is_timing_eager))
        if optimizer not in self._overrides:
            self._overrides[optimizer] = OptimizerOverride(session, optimizer)
            self._overrides[optimizer].install()

    def _install(self) -> None:
        self._installed = stack = contextlib.ExitStack()
        self._cause = "no step with enough work in it made the same calls twice"
        stack.callback(private.let_dynamo_in, private.keep_dynamo_out())
        stack.callback(private.remove_function_mode, self._session)
        self._listen(True)
        self._session.begin_step()

    def _listen(self, is_wanted: bool) -> None:
        """The mode goes under the user's own, which are popped in the order they were pushed."""
        modes = private.function_modes()
        if not is_wanted:
            private.remove_function_mode(self._session)
            self._session.compute_postponed()
        elif self._session not in modes:
            place = sum(isinstance(mode, private.DeviceContext) for mode in modes[:1])
            private.set_function_modes([*modes[:place], self._session, *modes[place:]])

    def _uninstall(self) -> None:
        if self._installed is None:
            return
        installed, self._installed = self._installed, None
        installed.close()
        for override in self._overrides.values():
            override.remove()
        self._overrides.clear()
        self._session.finish(may_compile=False)
        self._session.compute_postponed()


def _has_weights(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None
