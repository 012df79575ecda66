"""A seeded slice of OpInfo. It runs in a process of its own: importing it changes global flags."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long
TOOL = Path(__file__).parents[1] / "tools" / "conformance.py"
SLICE = 25

WITH_A_BROKEN_BACKEND = """
import os, runpy, sys, torch

@torch._dynamo.register_backend
def broken(graph, inputs):
    if "cos" in graph.code:
        os._exit(9)
    factor = 1.001 if "sin" in graph.code else 1
    return lambda *args: [output * factor for output in graph(*args)]

del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run(tmp_path, *command):
    record = tmp_path / "outcomes.json"
    status = subprocess.run([sys.executable, *command, "--jobs", "1", "--json", record]).returncode
    return status, json.loads(record.read_text())


def test_a_slice_of_opinfo_does_the_same_as_eager(tmp_path):
    status, outcomes = run(tmp_path, TOOL, "--slice", str(SLICE))
    assert {name: o["cause"] for name, o in outcomes.items() if o["status"] == "failed"} == {}
    assert (status, len(outcomes)) == (0, SLICE)
    assert sum(o["status"] == "passed" for o in outcomes.values()) > SLICE * 3 // 4


def test_a_crash_and_a_wrong_result_are_failures_and_the_run_goes_on(tmp_path):
    arguments = ["--backend", "broken", "--only", "cos", "sin", "exp"]
    status, outcomes = run(tmp_path, "-c", WITH_A_BROKEN_BACKEND, TOOL, *arguments)
    assert status == 1
    assert "exit code 9" in outcomes["cos"]["cause"] and "output" in outcomes["sin"]["cause"]
    assert [outcomes[op]["status"] for op in ("cos", "sin", "exp")] == [
        "failed",
        "failed",
        "passed",
    ]
