"""Watches the calls that a step makes while it is traced, and refuses what a graph would lose."""

from __future__ import annotations

import contextlib
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from torchweft.capture.composites import EagerComposites
from torchweft.capture.step.origins import Author, author_of_file, caller
from torchweft.capture.step.private_ddp import PREPARES_REDUCER
from torchweft.capture.step.shadows import Shadows
from torchweft.capture.step.state import State
from torchweft.core import private
from torchweft.core.errors import Untraceable

_OUTSIDE = "Do that outside the step, or in an operator declared with torchweft.register_effect"
_AS_ARGUMENT = "Pass the value to the step as an argument"
_IMPURE_FUNCTIONS = {
    "builtins": (("print", "input", "breakpoint"), _OUTSIDE),
    "io": (("open",), _OUTSIDE),
    "_io": (("open",), _OUTSIDE),
    "time": (None, _AS_ARGUMENT),
    "posix": (("urandom", "write", "read", "system", "mkdir", "unlink", "remove"), _OUTSIDE),
}
_READS_VALUES = ("tolist", "numpy", "data_ptr")
# What runs inside these is the tracing itself, or an import, and no part of the step.
_MACHINERY = (torch.fx.experimental.__path__[0], "<frozen importlib", warnings.__file__)
_GENERATOR_FILES = (torch.random.__file__, torch.cuda.random.__file__)
_SEEDERS = ("manual_seed", "seed", "manual_seed_all", "seed_all")
_OPTIMIZER_FOLDER = torch.optim.__path__[0]


def _impurity(function: Any) -> str | None:
    """What is wrong with calling this builtin, if anything."""
    name, owner = function.__name__, getattr(function, "__self__", None)
    if isinstance(owner, random.Random):
        return "draws from Python's `random`. Use PyTorch's random numbers"
    if (
        isinstance(owner, Tensor)
        and name in _READS_VALUES
        and not isinstance(owner, private.FakeTensor)
    ):
        return f"reads a tensor with `{name}`. {_AS_ARGUMENT}"
    if type(owner).__module__ in ("_io", "_socket", "_queue") or name in ("now", "today", "utcnow"):
        return f"calls `{function.__qualname__}`. {_OUTSIDE}"
    names, way_out = _IMPURE_FUNCTIONS.get(getattr(function, "__module__", None) or "", ((), ""))
    return f"calls `{name}`. {way_out}" if names is None or name in names else None


def _gpu_named(frame: FrameType) -> int:
    device = frame.f_locals["device"]
    index = device if isinstance(device, int) else torch.device(device).index
    return torch.cuda.current_device() if index is None else index


class Observer:
    """`on_random_state(state, is_restored, gpu)` hears a generator saved and restored."""

    def __init__(
        self,
        state: State,
        shadows: Shadows,
        on_random_state: Callable[[Tensor, bool, int | None], None],
        composites: EagerComposites,
    ) -> None:
        self._composites = composites
        self._backwards: list[FrameType] = []
        self.user_code: list[CodeType] = []
        self._state, self._shadows, self._on_random_state = state, shadows, on_random_state
        self._seen: set[tuple[CodeType, int]] = set()
        self._optimizer_frame: FrameType | None = None
        self._machinery_frame: FrameType | None = None
        self._refusal: Untraceable | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous = sys.getprofile()
        try:
            with private.compiling():
                sys.setprofile(self._hear)
                yield
        finally:
            sys.setprofile(previous)
            self._shadows.lift()
            while self._backwards:
                self._leave_backward()
        if self._refusal:  # The step caught it.
            raise self._refusal

    def _hear(self, frame: FrameType, event: str, arg: Any) -> None:
        if self._machinery_frame:
            if event == "return" and frame is self._machinery_frame:
                self._machinery_frame = None
                self._resume(frame.f_back)
            return
        try:
            if event == "call":
                self._shadows.lift()
                self._enter(frame)
                self._shadows.cover(frame)
            elif event == "return":
                self._leave(frame, arg)
                self._resume(frame.f_back)
            elif event == "c_call":
                self._check(frame, arg)
        except Untraceable as refusal:
            self._refusal = refusal
            raise

    def _resume(self, frame: FrameType | None) -> None:
        self._shadows.lift()
        if frame:
            self._shadows.cover(frame)

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_filename.startswith(_MACHINERY):
            self._machinery_frame = frame
            return
        if (code, id(frame.f_globals)) not in self._seen:
            self._seen.add((code, id(frame.f_globals)))
            self.user_code += [code] if author_of_file(code.co_filename) is Author.USER else []
            self._state.about_to_run(code, frame.f_globals)
        if code is torch.set_rng_state.__code__:
            self._on_random_state(frame.f_locals["new_state"], True, None)
        elif code is torch.cuda.set_rng_state.__code__:
            self._on_random_state(frame.f_locals["new_state"], True, _gpu_named(frame))
        elif code.co_name in _SEEDERS and code.co_filename in _GENERATOR_FILES:
            raise Untraceable("the step seeds PyTorch's generator. Do that before the step")
        elif code.co_name == "_log" and code.co_filename.endswith("logging/__init__.py"):
            self._refuse_for_user(frame, f"writes to a log. {_OUTSIDE}")
        elif code is PREPARES_REDUCER:
            raise Untraceable(
                "the step calls a DistributedDataParallel module that compile_step was not given. "
                "List the wrapped model after the step"
            )
        elif code.co_name == "_engine_run_backward":
            # PyTorch has set the mode aside, but a checkpoint must recompute as it first computed.
            self._backwards.append(frame)
            self._composites.__enter__()
        elif not self._optimizer_frame and code.co_filename.startswith(_OPTIMIZER_FOLDER):
            # Told that it is being compiled, an optimizer would branch on its step as a tensor.
            self._optimizer_frame = frame
            private.set_compiling(False)

    def _leave(self, frame: FrameType, result: Any) -> None:
        if frame is self._optimizer_frame:
            self._optimizer_frame = None
            private.set_compiling(True)
        elif self._backwards and frame is self._backwards[-1]:
            self._leave_backward()
        elif frame.f_code is torch.get_rng_state.__code__ and result is not None:
            self._on_random_state(result, False, None)
        elif frame.f_code is torch.cuda.get_rng_state.__code__ and result is not None:
            self._on_random_state(result, False, _gpu_named(frame))

    def _leave_backward(self) -> None:
        self._backwards.pop()
        self._composites.__exit__(None, None, None)

    def _check(self, frame: FrameType, function: Any) -> None:
        is_for_numpy = frame.f_code.co_name == "__array__"
        is_trusted = author_of_file(frame.f_code.co_filename) is Author.FRAMEWORK
        if (is_for_numpy or not is_trusted) and (problem := _impurity(function)):
            self._refuse_for_user(frame.f_back if is_for_numpy else frame, problem)

    def _refuse_for_user(self, frame: FrameType | None, problem: str) -> None:
        responsible = caller(frame, Author.PYTHON)
        if responsible and author_of_file(responsible.f_code.co_filename) is Author.USER:
            raise Untraceable(f"the step {problem}")
