"""Every kernel of the race's models becomes machine code for an A100 and an H100."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TOOL = Path(__file__).parents[3] / "tools" / "cubins.py"
WORKLOADS = "pointwise mlp gru pinn gnn gpt2 gpt2_124m llama bert resnet".split()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the race itself runs these kernels")
@pytest.mark.parametrize(
    "chosen",
    [pytest.param(["mlp"], marks=pytest.mark.long), pytest.param([], marks=pytest.mark.cubins)],
    ids=["mlp", "all"],
)
def test_kernels_compile_to_cubins(chosen, tmp_path):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_STORE_BINARY_ONLY": "1"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # Only a debugger reads it.
    output = subprocess.check_output([sys.executable, TOOL, *chosen], text=True, env=environment)
    compiled = re.findall(r"^(\w+): [1-9]\d* cubins for sm_(\d+)$", output, re.MULTILINE)
    assert compiled == [(name, number) for name in chosen or WORKLOADS for number in ("80", "90")]
