"""What a call of a compiled step costs outside its kernels, and whether calls grow the process.

python step_overhead.py [STEPS]
"""

import re
import statistics
import sys
import time
from pathlib import Path

from race import build, make_step

from torchweft.targets.cpu.launch import SegmentAction


def resident_mib():
    return int(re.findall(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def median_us(step, batches, calls=5000):
    seconds = []
    for call in range(calls):
        started = time.perf_counter()
        step(*batches[call % len(batches)])
        seconds.append(time.perf_counter() - started)
    return 1e6 * statistics.median(seconds)


def main(steps="100000"):
    workload, batches = build("workloads", "mlp")
    step = make_step("weft-step", workload)
    print(f"whole step: {median_us(step, batches):.1f} us")

    before = resident_mib()
    for call in range(int(steps)):
        step(*batches[call % len(batches)])
    print(f"resident: {before:.1f} MiB before {steps} steps, {resident_mib():.1f} MiB after")

    # The same call, with a range of no kernels handed to the native code.
    (compilation,) = step._session.paths.compilations
    for action in compilation.forward.executables[0]()._actions:
        if isinstance(action, SegmentAction):
            action._labels = []
    print(f"Python and call: {median_us(step, batches):.1f} us")


if __name__ == "__main__":
    main(*sys.argv[1:])
