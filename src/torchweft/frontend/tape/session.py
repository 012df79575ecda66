"""The mode that sees each call to PyTorch, and either puts it on the tape or lets it run.

A call goes on the tape if it touches a weight or a result of the tape. Any other runs at once,
unless it would overtake a read or a write that the tape has put off. Then the tape is *cut*: it
runs, and a new one begins.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from torchweft.compat import private
from torchweft.core.graph import is_plain
from torchweft.core.options import Options, TapeOptions
from torchweft.core.randomness import RandomState, random_state
from torchweft.frontend.tape import functions, modes
from torchweft.frontend.tape.cutter import Cutter
from torchweft.frontend.tape.entries import Key, Outcome
from torchweft.frontend.tape.modes import HOOKS, INFERENCE, current_modes
from torchweft.frontend.tape.observation import Observation, require_deferrable
from torchweft.frontend.tape.operands import Kind, Obstacle, is_exposed, slots_in
from torchweft.frontend.tape.pending import Pending
from torchweft.frontend.tape.tape import UNKNOWN, Tape
from torchweft.frontend.tracing.recorder import tensors_in

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Handler = Callable[["Session", Any, Args, Kwargs], Any]

MOST_ENTRIES = 20_000
_MOST_TAPES_OF_AN_UPDATE = 2
_NO_KWARGS: Kwargs = MappingProxyType({})
# `Function.apply` is invisible to a mode, but its node takes a number.
_sequence_number = private.next_autograd_sequence_number
_WORTH_FUSING = 1 << 15
"""After a cut, work on a smaller activation runs at once until it meets a weight."""
_ALWAYS_WANTED = (Pending, Parameter)
_SEQUENCES = (tuple, list)
_OVERTAKES = "a call uses memory that a deferred call reads or writes. Give one of them a clone"


class Session(Cutter, TorchFunctionMode):
    """One compiled step, or one `training()`. It belongs to one thread at a time.

    `handlers` has the functions that are neither deferred nor run as they come.
    """

    own_hooks: Sequence[Callable[..., None]] = ()
    """Those of the hooks after every optimizer's step that serve this session."""

    def __init__(
        self, options: Options, tape_options: TapeOptions, handlers: Mapping[Any, Handler]
    ) -> None:
        super().__init__(options, tape_options)
        self.roots: set[int] = set()
        """The `id` of each tensor that counts as a weight in this step."""
        self.is_updating = False
        """Whether an optimizer's own Python is running, whose state then counts as weights."""
        self._update_tapes: list[Tape] = []
        self.has_reducer = False
        """Whether DDP is in use, whose C++ must run inside each backward."""
        self.watches_nodes = False
        """Whether Python has got hold of an autograd node, and so may put hooks on one."""
        self._handlers, self._process = handlers, os.getpid()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ledger.calls += 1
        if func in functions.METADATA:
            if not (kwargs or self.tape.entries):
                return func(*args)
            with private.disable_subclass_functions():
                return func(*args, **(kwargs or _NO_KWARGS))
        with self.lock:
            if self.tape.entries and self._sequence_number != _sequence_number():
                self.cut_behind(modes.OUTSIDE_THE_MODE)
            try:
                handler = self._handlers.get(func, Session.route)
                return handler(self, func, args, kwargs or _NO_KWARGS)
            finally:
                self._sequence_number = _sequence_number()

    @property
    def is_listening(self) -> bool:
        """Whether a call made here and now would come to this mode first."""
        return private.innermost_function_mode() is self

    @property
    def takes_updates(self) -> bool:
        """Whether to put an optimizer's step on the tape, which needs no mode."""
        if self.ledger.is_mostly_python and not self.ledger.is_timing_eager:
            return threading.get_ident() == self._thread and not private.function_modes()
        return self.is_listening

    def outside_the_mode(self, call: Callable[..., Any], *args: Any) -> Any:
        """For a module or an optimizer, whose call does not come through `__torch_function__`."""
        with self.lock, private.disable_functions():
            if self.tape.entries and self._sequence_number != _sequence_number():
                self.cut_behind(modes.OUTSIDE_THE_MODE)
            try:
                return call(*args)
            finally:
                self._sequence_number = _sequence_number()

    def route(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if self.wants(args) or (kwargs and self.wants(kwargs.values())) or self.defers_everything:
            if self.tape.entries or self._may_begin(func, args, kwargs):
                return self.defer(func, args, kwargs)
        elif self.tape.entries and (touched := self._overtaken(func, args, kwargs)):
            if all(id(tensor) in self.tape.slots.by_id for tensor in touched):
                return self.defer(func, args, kwargs)
            self.cut(_OVERTAKES)
        elif self.tape.seed and self.tape.checkpoints.regions and functions.may_draw(func):
            self.cut("a checkpoint must draw its random numbers in the same order each time")
        return func(*args, **kwargs)

    def wants(self, values: Iterable[Any]) -> bool:
        for value in values:
            kind = type(value)
            if issubclass(kind, Tensor):
                if issubclass(kind, _ALWAYS_WANTED) or self._is_root(value):
                    return True
            elif issubclass(kind, _SEQUENCES) and self.wants(value):
                return True
        return False

    def _is_root(self, tensor: Tensor) -> bool:
        if self.tape.is_recording and self.tape.slots.is_result(tensor):
            return True
        if tensor.requires_grad and (
            tensor.is_leaf or (self.graph_is_open and tensor.numel() >= _WORTH_FUSING)
        ):
            return True
        if self.is_updating and not torch.is_grad_enabled():
            return tensor.dim() > 0
        return id(tensor) in self.roots and is_plain(tensor) and not is_exposed(tensor)

    def _may_begin(self, func: Any, args: Args, kwargs: Kwargs) -> bool:
        """Loading, saving and converting weights is no part of a step."""
        if self.is_updating and not (self.defers_everything or torch.is_grad_enabled()):
            may_begin = self._may_defer_update()
        elif self.defers_everything or self.is_updating or (args and id(args[0]) in self.roots):
            may_begin = True
        elif torch.is_grad_enabled():
            may_begin = func not in functions.DETACHES
        else:
            moves = func in functions.MOVES_STATE or functions.written_by(func, args, kwargs)
            may_begin = not moves and self.wants_inference(func, args)
        return may_begin and os.getpid() == self._process

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Round an optimizer's own Python."""
        was_updating, self.is_updating = self.is_updating, True
        try:
            yield
        finally:
            self.is_updating, self._update_tapes = was_updating, []

    def _may_defer_update(self) -> bool:
        """An optimizer that reads a norm of each weight is faster in PyTorch than in pieces."""
        if self.tape not in self._update_tapes:
            self._update_tapes.append(self.tape)
        return len(self._update_tapes) <= _MOST_TAPES_OF_AN_UPDATE

    def wants_inference(self, func: Any, args: Args) -> bool:
        """Whether to defer the use of a weight without gradients that is about to be made."""
        return True

    def _overtaken(self, func: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
        """The operands that keep the call from running before the tape."""
        tape = self.tape
        with private.disable_functions():
            found = [x for x in functions.written_by(func, args, kwargs) if tape.inputs_under(x)]
            if tape.written:
                found += filter(tape.will_write, tensors_in((args, kwargs)))
        return found

    def defer(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        try:
            settings = self.modes()
            if self.tape.checkpoints.is_repeating:
                return self.tape.checkpoints.repeated(func, self.tape.slots.tensors)
            self.tape.slots.call = func, args, kwargs
            key = self.tape.key(func, settings, args, kwargs)
            if (result := self.follow(key)) is UNKNOWN:
                if self.begins_anew(key):
                    self.tape.slots.call = None
                    return self.route(func, args, kwargs)
                result = self.record(key, func, args, kwargs)
        except Obstacle as obstacle:
            cause = str(obstacle)
        else:
            return result
        finally:
            self.tape.slots.call = None
        return self.in_pytorch(func, args, kwargs, cause)

    def modes(self) -> modes.Modes:
        """For the call at hand. A checkpoint's hooks become its number on the tape."""
        if (settings := current_modes()) is None:
            cause = modes.why_not_deferred()
            self.cut_behind(cause)
            raise Obstacle(cause)
        if settings[INFERENCE] != self.tape.last.modes[INFERENCE]:
            self.cut("inference mode begins or ends")
        if settings[HOOKS] is None or self.tape.checkpoints.is_repeating:
            return settings
        return *settings[:HOOKS], self.tape.checkpoints.number_of(settings[HOOKS])

    def follow(self, key: Key) -> Any:
        tape = self.tape
        if not tape.entries:
            self.graph_is_open |= key[1][modes.GRAD]
        if (result := tape.follow(key)) is not UNKNOWN and (self._open_cut or tape.last.cut_after):
            self._after_entry()
        return result

    def _after_entry(self) -> None:
        self.list_cut()
        if self.tape.last.cut_after:
            self.cut(self.tape.last.cut_after)

    def begins_anew(self, key: Key) -> bool:
        """Cuts the tape before a call that no guide knows, if a program should end there."""
        if len(self.tape.entries) < MOST_ENTRIES:
            return self.has_reducer and self._fills_a_bucket(key)
        self.cut(f"a program holds at most {MOST_ENTRIES:,} calls")
        return True

    def _fills_a_bucket(self, key: Key) -> bool:
        """DDP can send one program's gradients while the backward of the one before it runs."""
        ddp, tape = private.active_ddp(), self.tape
        if (
            ddp is None
            or ddp.process_group.size() == 1
            or not any(Kind(*x).requires_grad for x in key[4])
        ):
            return False
        leaves = filter(torch.is_tensor, map(tape.slots.at, tape.leaves))
        with private.disable_functions():
            if sum(leaf.nbytes for leaf in leaves) >= max(ddp.bucket_bytes_cap, 1):
                self.cut("a bucket of DistributedDataParallel is full")
        return tape is not self.tape

    def start_recording(self, key: Key) -> None:
        """Raises `Obstacle` for a call that has been seen to be one."""
        if cause := self.tape.last.obstacles.get(key):
            raise Obstacle(cause)
        try:
            with private.disable_functions():
                self.tape.start_recording()
        except BaseException:
            self.tape = Tape(self.paths, self._pending_type)
            raise

    def record(self, key: Key, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """Runs the call in PyTorch, and makes an entry of it if it could have been deferred."""
        self.start_recording(key)
        started, tape = time.perf_counter(), self.tape
        with private.disable_functions():
            operands = [*map(tape.slots.at, slots_in(key[2]))]
            try:
                require_deferrable(func, args, operands)
            except Obstacle as obstacle:
                tape.last.obstacles[key] = str(obstacle)
                raise
            seen = Observation(tape.slots, operands, self.fullgraph or self.defers_everything)
        saved, state = tape.checkpoints.saved_count(key[1][HOOKS]), random_state()
        with seen:
            result = func(*args, **kwargs)
        with private.disable_functions():
            try:
                self._require_in_order(seen, key, state)
                outcome = seen.outcome(result)
            except Obstacle as obstacle:
                cause = tape.last.obstacles[key] = str(obstacle)
                self._clear_way(operands, functions.written_by(func, args, kwargs), cause)
            else:
                saves = tape.checkpoints.saved_count(key[1][HOOKS]) > saved
                self.add(key, outcome._replace(saves=saves))
        self.ledger.overhead += time.perf_counter() - started - seen.seconds
        return result

    def _require_in_order(self, seen: Observation, key: Key, before: RandomState) -> None:
        if seen.draws and self.winding.is_seen(before):
            self.eager_random = True
        if seen.draws and self.eager_random and not (self.fullgraph or self.defers_everything):
            raise Obstacle("it must draw eager's own random numbers, in their order")
        if key[1][HOOKS] is not None and seen.inputs_written():
            raise Obstacle(
                "a checkpoint writes to a tensor, and will do so again when it recomputes"
            )

    def add(self, key: Key, outcome: Outcome) -> None:
        self.tape.record(key, outcome)
        self._after_entry()

    def in_pytorch(
        self, func: Any, args: Args, kwargs: Kwargs, cause: str, exposes: bool = False
    ) -> Any:
        """Runs the call now, after whatever it depends on."""
        if self.tape.entries:
            operands = tensors_in((args, kwargs))
            written = operands if exposes else functions.written_by(func, args, kwargs)
            with private.disable_functions():
                self._clear_way(operands, written, cause)
        return func(*args, **kwargs)

    def _clear_way(self, operands: Sequence[Tensor], written: Sequence[Tensor], cause: str) -> None:
        tape = self.tape
        tape.slots.begin_call(tape.last.end)
        if (
            any(tape.slots.is_result(x) for x in operands)
            or any(map(tape.will_write, operands))
            or any(map(tape.inputs_under, written))
            or tape.checkpoints.regions
        ):
            self.cut(cause)

    def after_backward(self, accumulates: bool) -> None:
        """One has become an entry."""
