"""Lends a step's session to a check, which finds its programs there and leaves nothing behind."""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

from torchweft.core.registry import registry
from torchweft.frontend import tape as tape_package
from torchweft.frontend.tape.ledger import Ledger
from torchweft.frontend.tape.modes import GRAD
from torchweft.frontend.tape.paths import Paths
from torchweft.frontend.tape.program import Program
from torchweft.frontend.tape.session import Session
from torchweft.frontend.tape.tape import Tape


class Tally(Ledger):
    """What became of the tapes of the latest step. It times nothing, and so never warns."""

    def begin_step(self, paths: Paths) -> None:
        self.has_recorded = self.is_uncompiled = self._has_trained = False
        self.drawing_lines: set[str] = set()
        """Where a program, and not PyTorch, draws random numbers."""
        self.updating_lines: set[str] = set()

    def count(self, tape: Tape, paths: Paths) -> None:
        self.has_recorded |= tape.is_recording
        if not tape.program:
            self.is_uncompiled |= tape.is_recording or paths.is_worth_compiling(tape.last)
        for entry in tape.entries:
            self._has_trained |= entry.is_differentiable
            if entry.outcome.draws and tape.program:
                self.drawing_lines.add(entry.line)
            if entry.is_update or (self._has_trained and tape.written and not entry.modes[GRAD]):
                self.updating_lines.add(entry.line)

    def end_step(self, paths: Paths, label: object) -> None:
        return None


@contextlib.contextmanager
def borrowed(session: Session) -> Iterator[Tally]:
    """Afterwards it has forgotten each sight, cut and compilation that came meanwhile."""
    saved = [(container, copy.copy(container)) for container in _containers(session)]
    known = len(session.paths.compilations)
    try:
        # The saved ones hold spare pending tensors, which would look wanted if they were used.
        session.tape, session._successors = Tape(session.paths, session._pending_type), {}
        session.ledger = tally = Tally()
        tally.begin_step(session.paths)
        yield tally
    finally:
        new, everyones = {*map(id, session.paths.compilations[known:])}, registry().compilations
        everyones[:] = [compilation for compilation in everyones if id(compilation) not in new]
        for container, items in saved:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(items)


def _containers(session: Session) -> Iterator[Any]:
    """All that it remembers in, the attributes of its parts included. A program learns nothing."""
    waiting: list[Any] = [vars(session)]
    seen = {id(session)}
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | set | deque):
            yield value
            waiting += value.values() if isinstance(value, dict) else value
        elif type(value).__module__.startswith(tape_package.__name__):
            waiting += [] if isinstance(value, Program) else [getattr(value, "__dict__", None)]
