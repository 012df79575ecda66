"""Run random programs against eager. With tests/ on PYTHONPATH: python -m programs --count 100"""

import argparse
import faulthandler
import multiprocessing
import sys
import traceback
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException

from programs.compare import check_program
from programs.generate import draw_program

PROGRAM_SECONDS = 300
BASELINE = "aot_eager"


class Failure(NamedTuple):
    text: str
    rejection: str = ""
    """Dynamo's reason, if it gave up before it called the backend."""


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

    def failure(self, source, backend):
        try:
            return self.call(find_failure, source, backend)
        except BrokenProcessPool:
            return Failure("the process crashed or hung; see its output above")


def find_failure(source, backend):
    faulthandler.dump_traceback_later(PROGRAM_SECONDS, exit=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            check_program(source, backend)
    except Exception as error:
        if isinstance(error, AssertionError) and str(error).startswith("call "):
            return Failure(str(error))
        in_dynamo = isinstance(error, TorchDynamoException)
        is_rejection = in_dynamo and not isinstance(error, BackendCompilerFailed)
        rejection = f"{type(error).__name__}: {error}".splitlines()[0] if is_rejection else ""
        return Failure(traceback.format_exc(limit=-6), rejection)
    finally:
        faulthandler.cancel_dump_traceback_later()
    return None


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m programs", description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--backend", default="weft")
    parser.add_argument("--file", type=Path, help="run this saved program, in this process")
    parser.add_argument("--brief", action="store_true", help="do not print failing programs")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    faulthandler.enable()
    if arguments.file:
        check_program(arguments.file.read_text(), arguments.backend)
        print("same as eager")
        return 0
    worker, rejected, failed, inherited = Worker(), [], [], []
    for seed in range(arguments.first, arguments.first + arguments.count):
        source = worker.call(draw_program, seed)
        if not (failure := worker.failure(source, arguments.backend)):
            continue
        theirs = failure if arguments.backend == BASELINE else worker.failure(source, BASELINE)
        if failure.rejection and theirs and theirs.rejection == failure.rejection:
            rejected.append(seed)
            print(f"seed {seed} reaches no backend: {failure.rejection}", flush=True)
            continue
        failed.append(seed)
        print(f"seed {seed} failed: {failure.text}", flush=True)
        if theirs and arguments.backend != BASELINE:
            inherited.append(seed)
            print(f"{BASELINE} fails too: {theirs.text.strip().splitlines()[-1]}")
        print("" if arguments.brief else source, flush=True)
    same = arguments.count - len(rejected) - len(failed)
    print(f"{same} of {arguments.count} programs do the same as eager")
    if rejected:
        print("seeds that Dynamo rejects for every backend:", *rejected)
    if failed:
        print("failing seeds:", *failed)
    if inherited:
        print(f"of those, failing with {BASELINE} too:", *inherited)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
