"""What the two commands share: their options, and a process that survives a crash or a hang."""

import argparse
import contextlib
import faulthandler
import multiprocessing
import os
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("TORCHWEFT_VERIFY", "1")

CRASHED = "the process crashed or hung; see its output above"
_PROGRAM_SECONDS = 300


class Worker:
    """A process that is replaced when it dies, so that a crash costs one program."""

    def __init__(self):
        self.pool = None

    def call(self, function, *args):
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            return self.pool.submit(function, *args).result()
        except BrokenProcessPool:
            self.pool.shutdown()
            self.pool = None
            raise


@contextlib.contextmanager
def time_limit():
    """Ends the process, with a traceback, if one program hangs."""
    faulthandler.dump_traceback_later(_PROGRAM_SECONDS, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def new_parser(module, description, noun):
    """`noun` says what the command draws: a program or a step."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("--count", type=int, default=100, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--file", type=Path, help=f"run this saved {noun}, in this process")
    parser.add_argument("--brief", action="store_true", help=f"do not print failing {noun}s")
    return parser
