"""The acceptance tests, random programs and OpInfo, with Triton in the place of C."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from programs.compare import check_program
from programs.generate import draw_program

import torchweft as weft

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("device")]
TOOLS = Path(__file__).parents[3] / "tools"
DO_NOT_APPLY = (
    "test_a_warm_step_leaves_pytorch_no_arithmetic",  # A GPU's products are library calls.
    "test_backend_is_found_by_name_without_an_import",  # Its process has no default device.
)
if torch.cuda.is_available():  # These take eager's error as the truth.
    DO_NOT_APPLY += (
        "test_embedding_rejects_negative_id",  # On a GPU, eager ruins the CUDA context.
        "test_integer_division_by_zero_raises",  # On a GPU, eager raises nothing.
    )

for module in ("test_backend", "test_semantics", "test_reported", "test_step"):
    for name, test in vars(importlib.import_module(module)).items():
        is_fixture = type(test).__name__ == "FixtureFunctionDefinition"
        if is_fixture or (name.startswith("test_") and name not in DO_NOT_APPLY):
            globals()[name] = test


@pytest.mark.parametrize("seed", range(100, 108))
def test_a_random_program_does_the_same_as_eager(seed):
    with torch.device("cpu"):
        source = draw_program(seed)
    print(source)
    check_program(source, "weft")


def test_these_suites_do_run_triton():
    compiled = weft.compile(torch.sin)
    compiled(torch.ones(3))
    assert "@triton.jit" in str(weft.last_traces(compiled)[-1])


def test_a_slice_of_opinfo_does_the_same_as_eager(device, tmp_path):
    pytest.importorskip("expecttest", reason="PyTorch's OpInfo imports it")
    record = tmp_path / "outcomes.json"
    options = ["--slice", "20", "--seed", "1", "--jobs", "1", "--device", device, "--json", record]
    subprocess.run([sys.executable, TOOLS / "conformance.py", *options])
    outcomes = json.loads(record.read_text())
    assert {name: o["cause"] for name, o in outcomes.items() if o["status"] == "failed"} == {}
    assert sum(o["status"] == "passed" for o in outcomes.values()) > 15
