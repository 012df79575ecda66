"""Run each script in jobs/ with and without `torchweft run`, and compare the two.

    python run_jobs.py [JOB ...] [--steps N] [--json FILE] [--logs FOLDER]

Every run is a fresh process, and Weft's has an empty kernel cache. A step is all that lies between
two optimizer steps, loading data, rollouts and validation included. Its steady time is the median
of five blocks' means in the second half of the run. The whole run is the process, from start to
exit. Break-even is the step from which Weft's run stays ahead; `~` marks one past the run's end,
extrapolated from the steady times. Weft then runs once more with the cache that it has filled, for
the warm break-even, and must reach the very same score.

Weft draws other random numbers than eager. So where the scores differ by more than 1%, eager runs
with two more seeds, and Weft's must be within twice their range of eager's first. If a job fails or
disagrees, the exit status is 1.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "jobs"
JOBS = (
    "trainer_classify trl_lora sentence_pairs lightning_digits sb3_control pyg_graphs "
    "whisper_tones lstm_words"
).split()
COLUMNS = (
    "job|score|eager|Weft|agrees|eager ms/step|Weft ms/step|speed|eager run s|Weft run s|"
    "programs|compiling s|break-even step|warm run s|warm break-even step"
).split("|")
CLOSE, OTHER_SEEDS, BLOCKS = 0.01, (1, 2), 5

Result = dict[str, Any]


class JobFailed(Exception):
    pass


def run(job: str, given: argparse.Namespace, *flags: str, cache: str | None = None) -> Result:
    """Under Weft, if it is given a folder for its cache."""
    weft = cache is not None
    command = [sys.executable, *(["-m", "torchweft", "run"] * weft), str(FOLDER / f"{job}.py")]
    command += [*(["--steps", str(given.steps)] if given.steps else []), *flags]
    name = " ".join([job, "weft" if weft else "eager", *flags])
    print(name, file=sys.stderr)
    environment, started = os.environ | {"TORCHWEFT_CACHE_DIR": cache or ""}, time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if given.logs:
        given.logs.mkdir(parents=True, exist_ok=True)
        (given.logs / (re.sub(r"[ -]+", "-", name) + ".log")).write_text(done.stdout + done.stderr)
    if done.returncode:
        raise JobFailed(f"{name} ended with status {done.returncode}:\n{done.stderr[-3000:]}")
    summary = re.findall(r"torchweft: (.*)", done.stderr)
    result = json.loads(done.stdout.splitlines()[-1])
    if len(result["step_ends"]) <= result["period"]:
        raise JobFailed(f"{name} needs more than {result['period']} steps to be timed.")
    steady = steady_seconds(result["step_ends"], result["period"])
    return result | {"run_seconds": seconds, "step_seconds": steady, "summary": summary}


def steady_seconds(ends: list[float], period: int) -> float:
    """Blocks hold whole periods, so that each has its share of what happens between epochs."""
    half = (len(ends) - 1) // 2
    size = max(half // BLOCKS // period, 1) * period
    lasts = [len(ends) - 1 - n * size for n in range(max(min(half // size, BLOCKS), 1))]
    return statistics.median((ends[last] - ends[last - size]) / size for last in lasts)


def break_even(eager: Result, weft: Result) -> int | None:
    lags = [
        ours - theirs for ours, theirs in zip(*(x["step_ends"] for x in (weft, eager)), strict=True)
    ]
    if lags[-1] < 0:
        return max((step for step, lag in enumerate(lags, 1) if lag >= 0), default=0) + 1
    saved = eager["step_seconds"] - weft["step_seconds"]
    return len(lags) + max(math.ceil(lags[-1] / saved), 1) if saved > 0 else None


def compare(job: str, given: argparse.Namespace) -> Result:
    # The first run of a job downloads its model and reads its libraries from the disk.
    subprocess.run([sys.executable, FOLDER / f"{job}.py", "--steps", "2"], capture_output=True)
    with tempfile.TemporaryDirectory() as cache:
        eager, weft, warm = (run(job, given, cache=folder) for folder in (None, cache, cache))
    if len(eager["step_ends"]) != len(weft["step_ends"]):
        raise JobFailed(f"{job} took another number of optimizer steps under Weft.")
    gap, allowed = abs(weft["score"] - eager["score"]), CLOSE * abs(eager["score"])
    scores = [eager["score"]]
    if gap > allowed:
        scores += [run(job, given, "--seed", str(seed))["score"] for seed in OTHER_SEEDS]
        allowed = max(allowed, 2 * (max(scores) - min(scores)))
    compiled = re.search(r"compiled (\d+) programs? in ([\d.]+) s", "\n".join(weft["summary"]))
    return {
        "eager": eager,
        "weft": weft,
        "eager_scores": scores,
        "warm": warm,
        "agrees": gap <= allowed and warm["score"] == weft["score"],
        "speed": eager["step_seconds"] / weft["step_seconds"],
        "programs": int(compiled[1]) if compiled else 0,
        "compile_seconds": float(compiled[2]) if compiled else 0.0,
        "break_even": break_even(eager, weft),
        "warm_break_even": break_even(eager, warm),
    }


def cells(result: Result) -> list[str]:
    if "error" in result:
        return ["failed"] + [""] * (len(COLUMNS) - 2)
    sides, scores = (result["eager"], result["weft"]), result["eager_scores"]

    def shown(step: int | None) -> str:
        return "never" if step is None else "~" * (step > len(sides[0]["step_ends"])) + f"{step:,}"

    seeds = f" (seeds: {min(scores):.4g} to {max(scores):.4g})" if len(scores) > 1 else ""
    return [
        sides[0]["metric"],
        *(f"{side['score']:.4g}" for side in sides),
        ("yes" if result["agrees"] else "**no**") + seeds,
        *(f"{side['step_seconds'] * 1000:.1f}" for side in sides),
        f"{result['speed']:.2f}x",
        *(f"{side['run_seconds']:.0f}" for side in sides),
        str(result["programs"]),
        f"{result['compile_seconds']:.1f}",
        shown(result["break_even"]),
        f"{result['warm']['run_seconds']:.0f}",
        shown(result["warm_break_even"]),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--steps", type=int, help="optimizer steps, instead of each job's own")
    parser.add_argument("--json", type=Path, help="write every figure here too")
    parser.add_argument("--logs", type=Path, help="keep each run's output in this folder")
    given = parser.parse_args()
    if unknown := [job for job in given.jobs if job not in JOBS]:
        parser.error(f"there is no job {unknown[0]!r}. Choose from {', '.join(JOBS)}")

    results: dict[str, Result] = {}
    for job in given.jobs or JOBS:
        try:
            results[job] = compare(job, given)
            print(
                *(f"  {line}" for line in results[job]["weft"]["summary"]),
                sep="\n",
                file=sys.stderr,
            )
        except JobFailed as error:
            results[job] = {"error": str(error)}
            print(error, file=sys.stderr)
        if given.json:
            given.json.write_text(json.dumps(results) + "\n")

    rows = [COLUMNS, ["---"] * len(COLUMNS), *([job, *cells(x)] for job, x in results.items())]
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")
    if speeds := [result["speed"] for result in results.values() if "speed" in result]:
        mean = statistics.geometric_mean(speeds)
        print(f"\nGeometric mean of {len(speeds)} of {len(results)} jobs: {mean:.2f}x eager.")
    return int(not all(result.get("agrees") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
