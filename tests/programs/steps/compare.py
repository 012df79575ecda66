"""Whether a step does the same under Weft as in eager."""

import itertools
import math
import re
from typing import NamedTuple
from unittest import mock

from programs.steps.observe import FILE, Run
from torchweft import CaptureError
from torchweft.frontend.tape.program import Program

TOLERANCE = 1e-8
_LATE_GRADIENT = re.compile(rf"{FILE}:(\d+).*the gradient of an intermediate tensor is asked for")


class Verdict(NamedTuple):
    is_compiled: bool
    """Whether compiled programs gave results more than once."""
    is_refused: bool
    """Whether the comparison ended early, at the one `CaptureError` that is meant."""


def check_step(source):
    """Raises AssertionError at the first thing that differs."""
    eager, run_program, program_runs = Run(source, compiled=False), Program.__call__, 0

    def counted(*args, **kwargs):
        nonlocal program_runs
        results = run_program(*args, **kwargs)
        program_runs += 1
        return results

    with mock.patch.object(Program, "__call__", counted):
        ours = Run(source, compiled=True)
    refused = [call for call, *error in ours.errors if _is_late_gradient(source, call, *error)]
    for expected, actual in itertools.zip_longest(eager.events, ours.events):
        if refused and actual and actual[:2] == (refused[0], "raised"):
            break
        if not _agree(expected, actual):
            call = (actual or expected).call
            errors = [f"\n{kind.__name__}: {text}" for n, kind, text in ours.errors if n == call]
            raise AssertionError(f"call {call}:\neager {expected}\nWeft  {actual}{''.join(errors)}")
    return Verdict(program_runs > 1, bool(refused))


def _is_late_gradient(source, call, kind, text):
    """A line that is under no condition has run at the first call, so it is not late."""
    if kind is not CaptureError or not call or not (found := _LATE_GRADIENT.search(text)):
        return False
    return source.splitlines()[int(found[1]) - 1].startswith(" " * 8)


def _agree(expected, actual):
    if type(expected) is not type(actual):
        return False
    if isinstance(expected, list | tuple):
        return len(expected) == len(actual) and all(map(_agree, expected, actual))
    if isinstance(expected, float):
        return math.isclose(expected, actual, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return expected == actual
