"""`torchweft run`: a script or a module, run as Python would run it, under `training()`."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from collections.abc import Iterator

from torchweft._api import explain, training
from torchweft.frontend.tape.training import Training
from torchweft.report import wording

_SHOWN_CUTS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "torchweft run [options] (SCRIPT | -m MODULE) [its own arguments]"
    parser.add_argument("--precision", choices=("bf16", "fp16"), help="run modules under autocast")
    parser.add_argument("--eager-random", action="store_true", help="draw eager's random numbers")
    parser.add_argument("--dynamic", action="store_const", const=True, help="compile for all sizes")
    parser.add_argument("--memory-budget", type=float, default=1.0, help="from 0 to 1")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a file, and its arguments")
    parser.set_defaults(fail=parser.error)


def run(given: argparse.Namespace) -> int:
    """Whatever the script raises, `SystemExit` included, goes on to the interpreter."""
    command = [*(given.module or ()), *given.script]
    if not command or not (given.module or os.path.exists(command[0])):
        given.fail(f"there is no file {command[0]!r}" if command else "name a script or a module")
    try:
        names = "precision", "eager_random", "dynamic", "memory_budget"
        context = training(**{name: getattr(given, name) for name in names})
    except ValueError as error:
        given.fail(str(error))
    process, sys.argv = os.getpid(), command
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if given.module else os.path.dirname(os.path.realpath(command[0]))
    context._warns = False  # The summary says the same.
    try:
        with context:
            if given.module:
                runpy.run_module(command[0], run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(command[0], run_name="__main__")
    finally:
        if os.getpid() == process and os.environ.get("RANK", "0") == "0":
            print(*(f"torchweft: {line}" for line in _summary(context)), sep="\n", file=sys.stderr)
    return 0


def _summary(context: Training) -> Iterator[str]:
    report = explain(context)
    if not report.compilations:
        yield f"compiled nothing: {context._why_nothing()}"
        return
    programs = f"{report.compilations} program" + "s" * (report.compilations > 1)
    yield f"compiled {programs} in {report.compile_seconds:.1f} s"
    yield from wording.gain(report._overview.gain)
    if report.fallbacks:
        yield f"operators that run in PyTorch: {', '.join(dict.fromkeys(report.fallbacks))}"
    yield from (f"cut at {cut}" for cut in report.cuts[:_SHOWN_CUTS])
