"""A function whose tensor work is deferred on each call, and run as a program at its end."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchweft.compat import private
from torchweft.core.options import Options, TapeOptions
from torchweft.frontend.standalone.last_call import LastCall
from torchweft.frontend.standalone.saving import save
from torchweft.frontend.tape import modules, pending
from torchweft.frontend.tape.handlers import HANDLERS
from torchweft.frontend.tape.overrides import ModuleOverride, OptimizerOverride, Override
from torchweft.frontend.tape.precision import autocasting
from torchweft.frontend.tape.session import Session

_LARGEST_BATCH = 64
"""A container with more items than this is not searched for tensors."""


class CompiledStep:
    """Called like the step."""

    def __init__(
        self,
        step: Callable[..., Any],
        owners: Sequence[Any],
        options: Options,
        tape_options: TapeOptions,
    ) -> None:
        functools.update_wrapper(self, step, updated=())
        for optimizer in (x for x in owners if isinstance(x, Optimizer) and step == x.step):
            step = functools.partial(_step_of, optimizer)
        self._step, self._owners, self._options = step, owners, options
        self._session = session = Session(options, tape_options, HANDLERS)
        self._modules = [owner for owner in owners if isinstance(owner, nn.Module)]
        stock = {id(x): x for root in self._modules for x in modules.outermost_stock(root)}
        optimizers = {id(x): x for x in owners if isinstance(x, Optimizer)}
        self._overrides: list[Override] = [
            *(ModuleOverride(session, module) for module in stock.values()),
            *(OptimizerOverride(session, optimizer) for optimizer in optimizers.values()),
        ]
        self._tensors = {id(owner) for owner in owners if isinstance(owner, Tensor)}
        self._last_call = LastCall(step, self._modules)
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._options.precision is None:
            return self._call(args, kwargs)
        with self._autocasting():
            return self._call(args, kwargs)

    def _autocasting(self) -> contextlib.AbstractContextManager[None]:
        if (dtype := self._options.autocast_type) is None:
            return contextlib.nullcontext()
        cast = {id(module) for root in self._modules for module in root.modules()}
        return autocasting(dtype, lambda module: id(module) in cast)

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._last_call.note(args, kwargs)
        # Inside another step, its calls join that one's tape.
        if self._session.has_given_up or private.has_function_mode(Session):
            return self._step(*args, **kwargs)
        with self._lock:
            session, stance, has_returned = self._session, None, False
            session.roots = self._tensors | {*map(id, _batch((*args, *kwargs.values())))}
            session.begin_step()
            try:
                stance = private.keep_dynamo_out()
                for override in self._overrides:
                    override.install()
                private.push_function_mode(session)
                result = self._step(*args, **kwargs)
                has_returned = True
            except RuntimeError as error:
                pending.annotate(error)
                raise
            finally:
                try:
                    self._leave(stance, has_returned)
                except KeyboardInterrupt:
                    self._leave(stance, may_compile=False)
                    raise
            session.judge_step()
            return result

    def _leave(self, stance: Any, may_compile: bool) -> None:
        private.remove_function_mode(self._session)
        for override in self._overrides:
            override.remove()
        private.let_dynamo_in(stance)
        self._session.finish(may_compile)

    def save(self, folder: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Writes the step and its state for `load_step`, and trains nothing.

        It is saved for arguments like those of its last call, or like those that are given.
        """
        with self._lock, self._autocasting():
            step, given = self._step, (args, kwargs)
            save(folder, step, self._owners, self._session, self._last_call, given, self._call)


def _step_of(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """The method that was bound before the call would pass the override by."""
    return optimizer.step(*args, **kwargs)


def _batch(values: Iterable[Any]) -> Iterator[Tensor]:
    """The arguments that are worth computing on. Masks and indices stay cheap to look at."""
    for value in values:
        if type(value) is Tensor:
            if value.is_floating_point():
                yield value
        elif isinstance(value, tuple | list | Mapping) and len(value) <= _LARGEST_BATCH:
            items = value.values() if isinstance(value, Mapping) else value
            yield from _batch(item for item in items if type(item) is Tensor)
