"""How long a step takes to save, and to load and run once in a process with no compiler.

python load_step.py [WORKLOAD ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
from race import build, make_step

LOADER = """
import time, safetensors.torch, torchweft
batch = [x for _, x in sorted(safetensors.torch.load_file("batch").items())]
started = time.perf_counter()
step = torchweft.load_step("step")
loaded = time.perf_counter()
step(*batch)
print(f"load {loaded - started:.3f} s, first call {time.perf_counter() - loaded:.3f} s")
"""


def measure(name, folder):
    workload, (batch, *_) = build("workloads", name)
    step = make_step("weft-step", workload)
    for _ in range(3):
        step(*batch)
    started = time.perf_counter()
    step.save(folder / "step")
    seconds, size = (
        time.perf_counter() - started,
        (folder / "step/state.safetensors").stat().st_size,
    )
    print(f"{name}: {size / 1e6:.1f} MB of state, save {seconds:.2f} s", end=", ", flush=True)
    safetensors.torch.save_file({str(n): x.clone() for n, x in enumerate(batch)}, folder / "batch")
    environment = os.environ | {"CC": "absent"}
    subprocess.run([sys.executable, "-c", LOADER], cwd=folder, env=environment, check=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["mlp", "gpt2"]:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, Path(scratch))
