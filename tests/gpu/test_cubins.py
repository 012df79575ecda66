"""Every kernel of the race's models becomes machine code for an A100 and an H100."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TOOL = Path(__file__).parents[2] / "tools" / "cubins.py"
GROUPS = ["pointwise mlp gru pinn gnn resnet", "gpt2 gpt2_124m", "llama bert"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the race itself runs these kernels")
@pytest.mark.parametrize("workloads", GROUPS)
def test_kernels_compile_to_cubins(workloads, tmp_path):
    names, environment = workloads.split(), os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, TOOL, *names], text=True, env=environment)
    compiled = re.findall(r"^(\w+): [1-9]\d* cubins for sm_(\d+)$", output, re.MULTILINE)
    assert compiled == [(name, number) for name in names for number in ("80", "90")]
