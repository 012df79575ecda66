"""The tapes of a session, one after another: when each runs, and what the user is told of that."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable

from torch import Tensor

from torchweft.compat import private
from torchweft.core.errors import CaptureError
from torchweft.core.options import Options, TapeOptions
from torchweft.core.records import Remark
from torchweft.frontend.origins import remark_here, warn_user
from torchweft.frontend.tape import modes, pending
from torchweft.frontend.tape.entries import Entry
from torchweft.frontend.tape.ledger import Ledger
from torchweft.frontend.tape.paths import MOST_PROGRAMS, Paths
from torchweft.frontend.tape.postponed import Postponed
from torchweft.frontend.tape.randomness import Winding
from torchweft.frontend.tape.tape import Precedent, Tape


class Cutter:
    is_one_call = True
    """Whether a step is a call of a function, and so is worth compiling however small it is."""

    def __init__(self, options: Options, tape_options: TapeOptions) -> None:
        super().__init__()
        self.lock, self.ledger = threading.RLock(), Ledger(not self.is_one_call)
        self.paths = Paths(options, tape_options.dynamic, self.complain)
        self.cuts: dict[Remark, None] = {}
        """Each place where a step has stopped being one program."""
        self.fullgraph = tape_options.fullgraph
        self.defers_everything = False
        """Even work on the batch alone, as a step that is saved must."""
        self.eager_random, self.winding = options.eager_random, Winding()
        self.graph_is_open = False
        """Whether a tensor with a history may yet be differentiated, and so is worth deferring."""
        self.has_bridges = self.has_given_up = False
        self.makers: dict[int, tuple[Callable[[], object], Entry]] = {}
        """By `id`: a differentiable result of an earlier tape, and the entry that made it."""
        self._pending_type = pending.subclass(self._compute_for_others)
        self.postponed = Postponed()
        self._open_cut: Remark | None = None
        self._successors: dict[Entry | None, Precedent] = {}
        """For the last entry of a tape, what the tape after it has left."""
        self._previous: Entry | None = None
        self._tapes_in_step = self._thread = 0
        self._sequence_number = 0
        """That of the next autograd node, as the session's last call left it."""
        self.tape = Tape(self.paths, self._pending_type)

    @property
    def was_cut(self) -> bool:
        return self._tapes_in_step > 0

    def cut(self, cause: str | Remark | None, may_compile: bool = True, ends: bool = False) -> None:
        """Runs the tape. With no cause nothing is listed. `ends` says that the step does too."""
        tape = self.tape
        if not tape.entries:
            return
        if isinstance(cause, str):
            if cause not in tape.last.remarks:
                tape.last.remarks[cause] = remark_here(cause)
            cause = tape.last.remarks[cause]
        self._open_cut = self._open_cut or cause
        is_whole = ends and self.is_one_call and not self._tapes_in_step
        is_last = ends and self.is_one_call and not (self.fullgraph or self.defers_everything)
        self._tapes_in_step += 1
        self.tape = Tape(self.paths, self._pending_type)
        try:
            with private.disable_functions():
                try:
                    tape.run(may_compile, is_whole, is_last, ends)
                except BaseException:
                    tape.wind_up()
                    raise
        finally:
            self._take_over_from(tape)

    def _take_over_from(self, tape: Tape) -> None:
        if len(self._successors) > MOST_PROGRAMS:  # The tapes before them may never come again.
            self._successors.clear()
        if tape.program:
            self._successors[self._previous] = tape.precedent
        self._previous = tape.last
        if precedent := self._successors.pop(tape.last, None):
            self.tape.guide, self.tape.precedent = precedent.guide, precedent
        self.has_bridges |= tape.has_bridges
        if tape.postponed:
            self.postponed.add(*tape.postponed)
        for tensor, entry in tape.interior:
            self.makers[id(tensor)] = weakref.ref(tensor), entry
        self.ledger.count(tape, self.paths)

    def cut_behind(self, cause: str) -> None:
        """For what the mode hears of too late. Later tapes end in time, after the call before."""
        if (tape := self.tape).entries:
            tape.last.cut_after = tape.last.cut_after or remark_here(cause)
            self.cut(tape.last.cut_after, may_compile=False)

    def _compute_for_others(self, tensor: Tensor) -> None:
        with self.lock:
            if not isinstance(tensor, pending.Pending) or self.postponed.compute(tensor):
                return
            if threading.get_ident() == self._thread:
                self.cut_behind(modes.OUTSIDE_THE_MODE)
            else:
                self.cut("another thread needs a tensor. Start it after the step")

    def compute_postponed(self) -> None:
        with self.lock:
            self.postponed.compute_all()

    def watch_for_threads(self) -> None:
        """Until the step ends. A weight is a plain tensor, so no mode sees a thread read it."""
        if threading.getprofile() is None:
            threading.setprofile(self._before_new_thread)

    def _before_new_thread(self, *_: object) -> None:
        sys.setprofile(None)
        with self.lock:
            if self.tape.written:
                self.cut("a new thread may read the weights. Start it after the step")

    def list_cut(self, otherwise: str | None = None) -> None:
        """More of the step's work has come after the last cut, which therefore cost something."""
        remark, self._open_cut = self._open_cut, None
        if remark := remark or (remark_here(otherwise) if otherwise else None):
            self.complain(remark)

    def complain(self, remark: Remark) -> None:
        self.cuts[remark] = None
        if self.fullgraph:
            raise CaptureError(f"{remark.line}: the step cannot be one program: {remark.text}.")

    def begin_step(self) -> None:
        self._thread, self._open_cut, self._tapes_in_step = threading.get_ident(), None, 0
        self.ledger.begin_step(self.paths)

    def finish(self, may_compile: bool = True) -> None:
        """Runs what is pending, at the end of a step. It may be called again."""
        with self.lock:
            self.graph_is_open = False
            if threading.getprofile() == self._before_new_thread:
                threading.setprofile(None)
            if not self.tape.entries:
                self.tape.slots.begin_call(0)
            elif self._sequence_number != private.next_autograd_sequence_number():
                self.cut_behind(modes.OUTSIDE_THE_MODE)
            else:
                self.cut(None, may_compile, ends=True)
            if self.is_one_call:
                self.compute_postponed()
            self.has_bridges = False
            if self.makers:
                self.makers = {k: x for k, x in self.makers.items() if x[0]() is not None}
            self.winding.forget()
            if self.eager_random and not self.paths.draws_nothing:
                self.paths.draws_nothing = True
                self._forget_paths()

    def judge_step(self, label: object = None) -> None:
        """Warns once if deferring does not pay. Steps with one `label` are expected to be alike."""
        if (trouble := self.ledger.end_step(self.paths, label)) is None:
            return
        self.has_given_up = self.ledger.is_in_vain
        cut, remark = next(iter(self.cuts), None), remark_here(trouble)
        if self.has_given_up:
            self.cuts[remark] = None
            self._forget_paths()
        cause = f" Its first cut is at {cut.line}: {cut.text}." if cut else ""
        warn_user(f"Weft does not pay at {remark.line}: {remark.text}.{cause}")

    def _forget_paths(self) -> None:
        self.paths.forget()
        self._successors.clear()
        self.tape, self._previous = Tape(self.paths, self._pending_type), None
