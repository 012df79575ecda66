"""Run random programs against eager. With tests/ on PYTHONPATH: python -m programs --count 100"""

import faulthandler
import sys
import traceback
import warnings
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException

from programs.command import CRASHED, Worker, new_parser, time_limit
from programs.compare import check_program
from programs.generate import draw_program

BASELINE = "aot_eager"


class Failure(NamedTuple):
    text: str
    rejection: str = ""
    """Dynamo's reason, if it gave up before it called the backend."""


def failure_of(worker, source, backend):
    try:
        return worker.call(find_failure, source, backend)
    except BrokenProcessPool:
        return Failure(CRASHED)


def find_failure(source, backend):
    try:
        with time_limit(), warnings.catch_warnings(action="ignore"):
            check_program(source, backend)
    except Exception as error:
        if isinstance(error, AssertionError) and str(error).startswith("call "):
            return Failure(str(error))
        in_dynamo = isinstance(error, TorchDynamoException)
        is_rejection = in_dynamo and not isinstance(error, BackendCompilerFailed)
        rejection = f"{type(error).__name__}: {error}".splitlines()[0] if is_rejection else ""
        return Failure(traceback.format_exc(limit=-6), rejection)
    return None


def parse_arguments():
    parser = new_parser("programs", __doc__, "program")
    parser.add_argument("--backend", default="weft")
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
        if not (failure := failure_of(worker, source, arguments.backend)):
            continue
        theirs = failure if arguments.backend == BASELINE else failure_of(worker, source, BASELINE)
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
