"""Runs the source of a step, and writes down all that Python can observe of it."""

import contextlib
import sys
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

import torchweft
from programs.rounding import default_dtype
from programs.steps.props import Skip, batch

FILE = "<random step>"
_LARGEST = 1e3
"""A step with larger values than this has diverged, and rounding would decide its results."""


class Event(NamedTuple):
    call: int
    what: str
    value: Any


class Run:
    """In float64, so that a small error stands out from rounding."""

    def __init__(self, source, compiled, **overrides):
        self.events, self.errors = [], []
        self._call, self._held = 0, []
        self._scope = scope = {"say": self._say, "see": self._see, "hold": self._hold}
        with default_dtype(torch.float64), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            exec(compile(source, FILE, "exec"), scope)
            scope.update(overrides)
            scope["restart"]()
            self._loop(compiled)
        self.events = [event._replace(value=_plain(event.value)) for event in self.events]

    def _loop(self, compiled):
        scope, context = self._scope, contextlib.nullcontext()
        step, options = scope["step"], scope["OPTIONS"]
        if compiled and scope["ENTRY"] == "training":
            context = torchweft.training(**options)
        elif compiled:
            state = scope["net"], scope["head"], *scope["optimizers"]
            step = torchweft.compile_step(step, *state, **options)
        with context:
            for self._call, (i, rows) in enumerate(zip(scope["CALLS"], scope["ROWS"], strict=True)):
                self._one_call(step, rows, i)
                if (self._call + 1) % scope["WATCHED_EVERY"] == 0:
                    self._watch()
        self._log("modes left", torch._C._len_torch_function_stack())
        self._log("gradients are on", torch.is_grad_enabled())

    def _one_call(self, step, rows, i):
        x, labels = batch(rows, i)
        self._held.append(x)
        try:
            self._held.append(step(x, labels, i))
        except Exception as error:
            # Its traceback would keep the step's tensors alive.
            self.errors.append((self._call, type(error), str(error)))
            if i < 0 and isinstance(error, IndexError):
                self._forget_what_followed_the_labels()
            self._log("raised", type(error).__name__)

    def _forget_what_followed_the_labels(self):
        """The error may come from a later line, so only the weights and their state must agree."""
        while self.events[-1].value != ("labels",):
            self.events.pop()
        self._held.clear()
        self._scope["restart"]()
        for optimizer in self._scope["optimizers"]:
            optimizer.zero_grad()
        torch.default_generator.manual_seed(1)

    def _log(self, what, value):
        self.events.append(Event(self._call, what, value))

    def _say(self, *values):
        self._log(_caller("say"), values)

    def _see(self, *tensors):
        """It reads no value, so it does not cut the tape."""
        seen = [t if t is None else (_facts(t), t.detach().clone()) for t in tensors]
        self._log(_caller("see"), seen)

    def _hold(self, *tensors):
        self._held += tensors

    def _watch(self):
        scope = self._scope
        state = {"held": self._held, **{x: scope[x] for x in ("gain", "buffer", "shared", "kept")}}
        state |= {x: scope[x].state_dict(keep_vars=True) for x in ("net", "head")}
        state["optimizers"] = [x.state_dict()["state"] for x in scope["optimizers"]]
        found = dict(_flattened("state", state))
        tensors = {name: x for name, x in found.items() if isinstance(x, torch.Tensor)}
        for name, tensor in [*tensors.items()]:
            if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
                tensors[f"{name}.grad"] = tensor.grad
        self._log("names", [*found | tensors])
        objects, storages = {}, {}
        for name, value in (found | tensors).items():
            if name not in tensors:
                self._log(name, _plain(value))
                continue
            self._log(name, value.tolist())
            self._log(f"kind of {name}", (type(value).__name__, _facts(value)))
            self._log(f"{name} is", objects.setdefault(id(value), name))
            storage, offset = value.untyped_storage().data_ptr(), value.storage_offset()
            owner, start = storages.setdefault(storage, (name, offset))
            self._log(f"{name} shares memory with", (owner, offset - start))
        self._log("a random number", torch.rand(()).item())
        self._held = []


def _caller(name):
    frame = sys._getframe(2)
    return f"{name} at line {frame.f_lineno}" if frame.f_code.co_filename == FILE else name


def _facts(tensor):
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return {
        "dtype": str(tensor.dtype),
        "shape": [*tensor.shape],
        "strides": [stride if size > 1 else None for size, stride in pairs],
        "requires_grad": tensor.requires_grad,
        "is_leaf": tensor.is_leaf,
    }


def _flattened(name, value):
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(f"{name}.{key}", item)
    else:
        yield name, value


def _plain(value):
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    return [*map(_plain, value)] if isinstance(value, list | tuple) else value


def runs_in_eager(source):
    """Whether it raises only what it means to, and its values stay small."""
    run = Run(source, compiled=False, WATCHED_EVERY=5)
    calls = run._scope["CALLS"]
    if not all(kind is Skip or (calls[n] < 0 and kind is IndexError) for n, kind, _ in run.errors):
        return False
    values = (x for _, x in _flattened("", [event.value for event in run.events]))
    return all(abs(x) < _LARGEST for x in values if isinstance(x, float))
