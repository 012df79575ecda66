"""Test and time Weft on this machine, and write a report that you can send to its maintainers.

It needs no network. Each part runs in a process of its own, with a share of the time that is left.
Its output goes into the report line by line, and the next part runs whatever became of this one.
"""

import argparse
import contextlib
import importlib.util
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
GPU_RACE = "benchmarks/race.py --device cuda --with inductor,inductor-graphs,weft-step --rounds 5"


class Part(NamedTuple):
    title: str
    arguments: str
    """Of Python."""
    share: float
    """Of the time."""
    skipped: str = ""
    """Why it cannot run here."""


def parts(cores_arguments: str) -> list[Part]:
    import torch

    def lacks(*packages: str) -> str:
        missing = [name for name in packages if not importlib.util.find_spec(name)]
        return f"{', '.join(missing)} is not installed" if missing else ""

    no_gpu = "" if torch.cuda.is_available() else "PyTorch finds no GPU"
    no_models = no_gpu or lacks("transformers")
    workers = "" if lacks("xdist") else f"-n {min(torch.get_num_threads(), 8)}"
    tests = f"-m pytest tests/targets/cuda -q --tb=short -p no:cacheprovider {workers}"
    return [
        Part("The machine", "-m torchweft doctor", 4),
        Part("GPU tests", tests, 12, no_gpu or lacks("pytest")),
        Part("GPU race: GPT-2 in bf16", f"{GPU_RACE} gpt2_xl", 13, no_models),
        Part("GPU race: Llama in bf16", f"{GPU_RACE} llama_xl", 10, no_models),
        Part("GPU race: ResNet and small models", f"{GPU_RACE} resnet_xl mlp gnn", 9, no_gpu),
        Part("From one core to all", f"benchmarks/cores.py {cores_arguments}", 13),
    ]


def run(arguments: str, seconds: float, write: Callable[[str], None]) -> str:
    """Says what became of it."""
    command, pipe = [sys.executable, "-u", *shlex.split(arguments)], subprocess.PIPE
    with subprocess.Popen(
        command, cwd=ROOT, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
    ) as process:

        def copy_output() -> None:
            for line in process.stdout or ():
                write("    " + line.decode(errors="replace").rstrip())

        (reader := threading.Thread(target=copy_output)).start()
        try:
            status = process.wait(seconds)
            return f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # A race has processes of its own.
            reader.join()


def report(chosen: Sequence[Part], seconds: float, write: Callable[[str], None]) -> bool:
    """Says whether every part that could run has passed."""
    deadline, outcomes = time.monotonic() + seconds, []
    for n, part in enumerate(chosen):
        if part.skipped:
            outcomes.append(f"skipped, because {part.skipped}")
            continue
        write(f"\n## {part.title}\n\n    $ python {part.arguments}")
        started, shares = time.monotonic(), sum(x.share for x in chosen[n:] if not x.skipped)
        outcomes.append(run(part.arguments, (deadline - started) * part.share / shares, write))
        write(f"\nIt {outcomes[-1]} after {time.monotonic() - started:.0f} s.")
    write("\n## Summary\n")
    for part, outcome in zip(chosen, outcomes, strict=True):
        write(f"- {part.title}: {outcome}")
    return all(outcome.startswith(("passed", "skipped")) for outcome in outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("hardware-report.md"))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--cores", default="", help="the arguments of cores.py, as one word")
    arguments = parser.parse_args()
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), HF_HUB_OFFLINE="1")
    with (
        arguments.output.open("w", encoding="utf-8") as file,
        tempfile.TemporaryDirectory() as cache,
    ):
        os.environ["TORCHWEFT_CACHE_DIR"] = cache

        def write(line: str) -> None:
            for stream in (sys.stdout, file):
                print(line, file=stream, flush=True)

        write(f"# Weft's hardware report, {time.strftime('%Y-%m-%d')}")
        has_passed = report(parts(arguments.cores), arguments.minutes * 60, write)
    print(f"\nThe report is in {arguments.output}.")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
