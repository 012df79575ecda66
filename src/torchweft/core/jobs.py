"""Commands that run beside Python. None outlives its `Jobs`, even after an error or Ctrl-C."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchweft.core.interrupts import PostponedInterrupts, allow_interrupt

_POLL_SECONDS = 0.002
_SPARE_JOBS = 2
"""With a few more than there are cores, no core idles while a long job ends."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Jobs(contextlib.ExitStack):
    """Each has a name, and they share a folder that whoever adds the first one provides."""

    def __init__(self) -> None:
        super().__init__()
        self.folder: Path | None = None
        self._waiting: dict[str, Sequence[str]] = {}
        self._started: dict[str, subprocess.Popen[bytes]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._waiting or name in self._started

    def add(self, name: str, command: Sequence[str]) -> None:
        self._waiting[name] = command
        self._start_some()

    @PostponedInterrupts()
    def failure(self, names: Sequence[str]) -> tuple[int, str] | None:
        """Waits for those, or until one fails. It then gives that one's status and output."""
        while True:
            self._start_some()
            statuses = {n: self._started[n].poll() if n in self._started else None for n in names}
            for name, status in statuses.items():
                if status:
                    return status, self._log(name).read_text(errors="replace")
            if None not in statuses.values():
                return None
            time.sleep(_POLL_SECONDS)
            allow_interrupt()

    @PostponedInterrupts()
    def _start_some(self) -> None:
        running = sum(process.poll() is None for process in self._started.values())
        for name in [*self._waiting][: max(usable_cores() + _SPARE_JOBS - running, 0)]:
            self._started[name] = self.enter_context(self._running(name, self._waiting.pop(name)))

    @contextlib.contextmanager
    def _running(self, name: str, command: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
        # The group and the folders let us remove a compiler's own children and temporary files too.
        variables = ("TMPDIR", "ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR")
        with self._log(name).open("wb") as output:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=os.environ | dict.fromkeys(variables, str(self.folder)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _log(self, name: str) -> Path:
        assert self.folder
        return self.folder / f"{name}.log"
