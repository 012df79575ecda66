"""Where the time of a session's steps goes, and whether deferring their calls pays."""

from __future__ import annotations

import functools
import operator
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable

from torchweft.core.records import Gain
from torchweft.frontend.tape.eager_time import Run, eager_step_seconds
from torchweft.frontend.tape.paths import Paths
from torchweft.frontend.tape.tape import Tape
from torchweft.frontend.timing import NOTICEABLY_SLOWER

_WINDOW, _MOST_UNCOMPILED = 32, 28
"""A session gives up once that many of the latest steps have run mostly in PyTorch."""
_MOST_LABELS = 16
_LONG_TRIAL = 8
"""Of windows. Evaluations and rollouts come seldom, so only that many show their share."""
_TIMED_IN_EAGER = range(96, 98)
_SECONDS_A_CALL, _SECONDS_A_CUT = 6e-6, 4e-4
"""What a mode adds to a call, and a cut to a step. They are not timed, so that runs repeat."""
_MOSTLY_PYTHON = (
    "the steps make many small calls that no program holds, so watching them costs more than "
    "compiling saves. From here on only the optimizers' steps are compiled"
)
_WARM = "from two steps that ran in PyTorch"
_COLD = "from a few cold steps, so it may be well too high"


class _Timings:
    """Of steps that are alike."""

    def __init__(self) -> None:
        self.count = 0
        self.eager: deque[float] = deque(maxlen=_WINDOW)
        self.unwatched: list[float] = []
        """Of the steps that were left to PyTorch so as to be timed."""
        self.compiled: deque[float] = deque(maxlen=_WINDOW)
        self.in_programs: deque[float] = deque(maxlen=_WINDOW)
        self.runs: list[Run] = []
        self.deferring = 0.0
        """The programs of the latest compiled step, and about what deferring their calls cost."""


class Ledger:
    def __init__(self, is_a_loop: bool = False) -> None:
        self._is_a_loop = is_a_loop
        self.overhead = 0.0
        """What recording has added to this step."""
        self.calls = 0
        """That the mode has seen in this step."""
        self.is_in_vain = self.is_mostly_python = False
        self._steps = 0
        self._saved = self._saved_in_all = 0.0
        """An estimate, for this step and for all, beside what compiling the optimizer saves."""
        self._saved_lately: deque[float] = deque(maxlen=_WINDOW)
        self._uncompiled: deque[bool] = deque(maxlen=_WINDOW)
        self._timings: dict[object, _Timings] = defaultdict(_Timings)
        self._started = self._in_programs = 0.0
        self._before = 0.0, 0.0
        self._calls_compiled = self._calls_not = 0
        self._has_warned = False
        self._runs: list[Run] = []
        self._time_eager: Callable[[], float | None] | None = None
        """It is costly, so reports share its answer until the next step."""

    def begin_step(self, paths: Paths) -> None:
        self._started, self._before = time.perf_counter(), paths.seconds()
        self.overhead = self._in_programs = 0.0
        self._runs, self._time_eager = [], None
        self._saved = _SECONDS_A_CUT  # The last tape of a step is not cut.
        self._calls_compiled = self._calls_not = self.calls = 0

    @property
    def is_timing_eager(self) -> bool:
        """First sights are cold, so a long loop runs a few of its later steps in PyTorch."""
        return self._is_a_loop and self._steps in _TIMED_IN_EAGER

    def count(self, tape: Tape, paths: Paths) -> None:
        """A tape that has just run."""
        self._saved -= _SECONDS_A_CUT
        if tape.program:
            self._calls_compiled += len(tape.entries)
            self._in_programs += tape.seconds
            self._runs.append((tape.program, tape.numbers))
            self._saved += tape.program.seconds_saved
        elif tape.is_recording and paths.is_new_length(tape.last):
            return
        elif tape.is_recording or paths.is_worth_compiling(tape.last):
            self._calls_not += len(tape.entries)

    def end_step(self, paths: Paths, label: object) -> str | None:
        """Gives what the user should hear of, once."""
        compiling, in_backward = map(operator.sub, paths.seconds(), self._before)
        seconds = time.perf_counter() - self._started - compiling
        if label not in self._timings and len(self._timings) == _MOST_LABELS:
            del self._timings[next(iter(self._timings))]
        timings, is_uncompiled = self._timings[label], self._calls_not > self._calls_compiled
        timings.count += 1
        self._uncompiled.append(is_uncompiled)
        if self.is_timing_eager:
            timings.unwatched.append(seconds)
        elif not self._calls_compiled:
            timings.eager.append(seconds - self.overhead - self.calls * _SECONDS_A_CALL)
        elif not self._calls_not:
            timings.compiled.append(seconds)
            timings.runs = self._runs
            timings.deferring = self.calls * _SECONDS_A_CALL + len(self._runs) * _SECONDS_A_CUT
            timings.in_programs.append(self._in_programs + in_backward)
        if is_uncompiled and sum(self._uncompiled) >= _MOST_UNCOMPILED:
            self.is_in_vain = True
            return (
                f"{_MOST_UNCOMPILED} of the last {_WINDOW} steps took a path that had no program, "
                "so every later step runs in PyTorch. Pad or bucket what varies, so that steps "
                "make the same calls"
            )
        self._steps += 1
        if not self._is_a_loop or self.is_mostly_python:
            return None
        trouble = self._judge_watching() or self._judge_speed(paths)
        is_news, self._has_warned = not self._has_warned, self._has_warned or bool(trouble)
        return trouble if is_news else None

    def _judge_watching(self) -> str | None:
        saved = self._saved - self.calls * _SECONDS_A_CALL
        self._saved_lately.append(saved)
        self._saved_in_all += saved
        windows, is_within_one = divmod(self._steps, _WINDOW)
        if is_within_one:
            return None
        loses_in_all = windows >= _LONG_TRIAL and self._saved_in_all < 0
        self.is_mostly_python = loses_in_all or max(self._saved_lately) < 0
        return _MOSTLY_PYTHON if self.is_mostly_python else None

    def _judge_speed(self, paths: Paths) -> str | None:
        if self._steps != _TIMED_IN_EAGER.stop:
            return None
        gain = self.gain(paths)
        if gain.speedup is None or gain.speedup * NOTICEABLY_SLOWER >= 1:
            return None
        return (
            f"a step takes {1 / gain.speedup:.1f} times as long as it did in PyTorch, and "
            f"only {gain.kernel_share:.0%} of it is tensor work that Weft has compiled"
        )

    def gain(self, paths: Paths) -> Gain:
        steps = max((timings.count for timings in self._timings.values()), default=0)
        if not (known := [timings for timings in self._timings.values() if timings.compiled]):
            return Gain(steps, paths.seconds()[0])
        compiled = sum(statistics.median(timings.compiled) for timings in known)
        share = sum(statistics.median(timings.in_programs) for timings in known) / compiled
        is_warm = all(timings.unwatched for timings in known)
        samples = [timings.unwatched or timings.eager for timings in known]
        eager = sum(map(min, samples)) if all(samples) else None
        if is_warm:
            return Gain(steps, paths.seconds()[0], eager, compiled, share, _WARM)
        runs = [run for timings in known for run in timings.runs]
        in_python = max(0, compiled * (1 - share) - sum(timings.deferring for timings in known))
        again = functools.partial(eager_step_seconds, in_python, runs)
        self._time_eager = self._time_eager or functools.cache(again)
        return Gain(steps, paths.seconds()[0], eager, compiled, share, _COLD, self._time_eager)
