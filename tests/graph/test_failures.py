"""A fault in Weft itself names the node and the user's line, and leaves a script to repeat it."""

import re
import runpy
import tempfile

import pytest
import torch
import torch.nn.functional as F

import torchweft as weft
from torchweft.ir import stages
from torchweft.schedule import bufferise


@torch.library.custom_op("failures::own", mutates_args=())
def own(x: torch.Tensor) -> torch.Tensor:
    return x + 1


own.register_fake(torch.empty_like)


def program(x):
    y = F.dropout(own(x.detach()), 0.5).masked_fill(x > 1, -torch.inf).to(torch.float64)
    return (y[:, 1:] * x[::2].sum()).cumsum(0)


LINE = program.__code__.co_firstlineno + 2


def step(x):
    return program(x).detach()


@pytest.mark.parametrize("door", ["backend", "step"])
def test_a_failure_names_its_node_and_its_script_repeats_it(door, monkeypatch, tmp_path):
    def broken(out, stage):
        raise ZeroDivisionError("planted")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    compiled = weft.compile(program, dynamic=True)
    if door == "step":  # Without `fullgraph`, the operator would cut it into parts too small.
        compiled = weft.compile_step(step, fullgraph=True)
    with monkeypatch.context() as planted:
        planted.setattr(bufferise, "_RULES", {**bufferise._RULES, stages.Cumulative: broken})
        with pytest.raises(Exception, match="fault in Weft") as failure:
            for _ in range(2):
                compiled(torch.randn(6, 4, requires_grad=True))
        assert re.search(
            rf"node cumsum \(aten.cumsum.default\) at .*py:{LINE}:", str(failure.value)
        )
        (script,) = tmp_path.glob("weft-failure-*.py")
        assert str(script) in str(failure.value)
        with pytest.raises(ZeroDivisionError, match="planted"):
            runpy.run_path(str(script))
    assert len(runpy.run_path(str(script))["graph"].nodes) > 10
