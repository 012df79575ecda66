"""Run random training steps against eager. With tests/ on PYTHONPATH: python -m programs.steps"""

import faulthandler
import queue
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from programs.command import CRASHED, Worker, new_parser, time_limit
from programs.steps.compare import Verdict, check_step
from programs.steps.generate import draw_step
from programs.steps.observe import runs_in_eager
from programs.steps.shrink import shrink

LEAST_COMPILED = 0.8
"""The share of the steps that must have run compiled, or the comparison has shown little."""


def verdict_or_failure(source):
    try:
        with time_limit():
            return check_step(source)
    except AssertionError as error:
        return str(error)
    except Exception:
        return traceback.format_exc(limit=-6)


def outcome_of(worker, source):
    try:
        return worker.call(verdict_or_failure, source)
    except BrokenProcessPool:
        return CRASHED


def run_seed(worker, seed, shrinks):
    def fails(source):
        return worker.call(runs_in_eager, source) and isinstance(outcome_of(worker, source), str)

    source = worker.call(draw_step, seed)
    if isinstance(outcome := outcome_of(worker, source), str) and shrinks:
        source = shrink(source, fails)
        outcome = outcome_of(worker, source)
    return seed, source, outcome


def run_seeds(seeds, worker_count, shrinks):
    idle = queue.SimpleQueue()
    for _ in range(worker_count):
        idle.put(worker := Worker())
        worker.call(int)  # It forks now, before there are threads.

    def on_an_idle_worker(seed):
        worker = idle.get()
        try:
            return run_seed(worker, seed, shrinks)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(worker_count) as threads:
        yield from threads.map(on_an_idle_worker, seeds)


def parse_arguments():
    parser = new_parser("programs.steps", __doc__, "step")
    parser.add_argument("--workers", type=int, default=1, help="how many processes run them")
    parser.add_argument("--shrink", action="store_true", help="make failing steps smaller")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    faulthandler.enable()
    if arguments.file:
        print("same as eager:", check_step(arguments.file.read_text()))
        return 0
    started, verdicts, failed = time.perf_counter(), [], []
    seeds = range(arguments.first, arguments.first + arguments.count)
    for seed, source, outcome in run_seeds(seeds, arguments.workers, arguments.shrink):
        if isinstance(outcome, Verdict):
            verdicts.append(outcome)
        else:
            failed.append(seed)
            print(f"seed {seed} failed: {outcome}\n{'' if arguments.brief else source}", flush=True)
    compiled, refused = sum(x.is_compiled for x in verdicts), sum(x.is_refused for x in verdicts)
    seconds = time.perf_counter() - started
    print(f"{len(verdicts)} of {len(seeds)} steps do the same as eager, in {seconds:.0f} s")
    print(f"{compiled} of those ran compiled; {refused} asked too late for a gradient")
    if failed:
        print("failing seeds:", *failed)
    elif compiled < LEAST_COMPILED * len(verdicts):
        print("too few ran compiled")
        return 1
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
