"""Hears the calls of a traced step that no mode of PyTorch sees."""

from __future__ import annotations

import contextlib
import random
from types import FrameType
from typing import Any

import torch

from torchweft.compat import private
from torchweft.frontend.origins import Author, author_of_file, caller, is_users_own
from torchweft.frontend.standalone.calls import StepCalls
from torchweft.frontend.standalone.conversions import real_globals
from torchweft.frontend.standalone.numbers import Arithmetic
from torchweft.frontend.standalone.recorder import StepRecorder
from torchweft.frontend.tape.optimizers import is_stock
from torchweft.frontend.tracing.python import GeneratorListener

AS_ARGUMENT = "Do that outside the step, and pass the value in a tensor"
SEEDED = "the generator has been seeded or set. Do that outside the step"
_OPTIMIZERS = torch.optim.__path__[0]


class Listener:
    def __init__(self, calls: StepCalls, recorder: StepRecorder, arithmetic: Arithmetic) -> None:
        self._calls, self._arithmetic = calls, arithmetic
        self._generator = GeneratorListener(
            recorder.save_random_state,
            recorder.restore_random_state,
            lambda verb: arithmetic.refuse(SEEDED),
        )
        self._open: dict[FrameType, contextlib.ExitStack] = {}
        """What holds until each of these frames returns."""

    def __call__(self, frame: FrameType, event: str, value: Any) -> None:
        self._generator(frame, event, value)
        if event == "call":
            real_globals(frame.f_back or frame)
            self._enter(frame)
        elif event == "return":
            real_globals(frame)
            if frame in self._open:
                self._open.pop(frame).close()
        elif event == "c_call" and (source := _outside_source(frame, value)):
            self._arithmetic.refuse(f"the step {source}. {AS_ARGUMENT}")

    def close(self) -> None:
        """Python removes a listener that raises."""
        while self._open:
            self._open.popitem()[1].close()

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        if code is private.RUNS_BACKWARD:
            # PyTorch has set the mode aside, but hooks and checkpoints need it.
            self._open.setdefault(frame, contextlib.ExitStack()).enter_context(self._calls)
        elif code.co_name == "step" and code.co_filename.startswith(_OPTIMIZERS):
            if isinstance(optimizer := frame.f_locals.get("self"), torch.optim.Optimizer):
                self._enter_update(frame, optimizer)
        elif "type" in code.co_names and is_users_own(code.co_filename):
            self._arithmetic.on_value(frame, False)  # A proxy cannot hear `type(x)`.

    def _enter_update(self, frame: FrameType, optimizer: torch.optim.Optimizer) -> None:
        stack = self._open[frame] = contextlib.ExitStack()
        stack.enter_context(private.compiling(False))  # It would branch on its count as a tensor.
        if is_stock(optimizer):
            stack.callback(setattr, self._calls, "update", self._calls.update)
            self._calls.update = frame
            for group in optimizer.param_groups:
                stack.callback(group.update, dict(group))
                group.update(self._calls.settings(group))


def _outside_source(frame: FrameType, function: Any) -> str | None:
    author = author_of_file(frame.f_code.co_filename)
    if function.__name__ in ("start_new_thread", "start_joinable_thread"):
        return "starts a thread"
    is_random = isinstance(function.__self__, random.Random) or function.__name__ == "urandom"
    asker = caller(frame, Author.PYTHON) if is_random else None
    if asker and author_of_file(asker.f_code.co_filename) is Author.USER:
        return "reads Python's random numbers"
    is_clock = function.__module__ == "time" or function.__qualname__ == "datetime.now"
    return "reads the clock" if is_clock and author is Author.USER else None
