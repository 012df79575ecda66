"""The examples for other libraries train as they do in eager PyTorch, and wholly in Weft."""

import contextlib
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import torchweft as weft


def training_of(example):
    return runpy.run_path(f"{Path(__file__).parents[1]}/examples/{example}.py")["train"]


@contextlib.contextmanager
def compiling(times):
    before = weft.explain()
    yield
    after = weft.explain()
    assert after.compilations - before.compilations == times, after.causes[before.compilations :]
    assert after.fallbacks == before.fallbacks and len(after.kernels) > len(before.kernels)


@pytest.mark.long
@pytest.mark.parametrize("way", ["loop", "model"])
def test_hugging_face_trainer_compiles_once_for_all_lengths(way, tmp_path):
    def run(compiles):
        folder = tmp_path / str(compiles)
        trainer = train(str(folder), compiles, examples=44, layers=1, dropout=0.0)
        logs = trainer.state.log_history
        figures = [log[k] for log in logs for k in ("loss", "grad_norm", "eval_loss") if k in log]
        (checkpoint,) = folder.glob("*/model.safetensors")
        return torch.tensor(figures), load_file(checkpoint)

    train = training_of("hf_trainer")
    with compiling(times=2):  # Also for the update, or for evaluation.
        found = run(way)
    assert_close(found, run(None))


@pytest.mark.parametrize(
    ("compiles", "times"), [pytest.param("step", 3, marks=pytest.mark.long), ("model", 1)]
)
def test_lora_with_gradient_accumulation(compiles, times):
    def run(compiles):
        model, losses = train(compiles, updates=3, layers=1)
        return losses, model.state_dict()

    train = training_of("lora")
    with compiling(times):  # A step's first, middle and last batches differ.
        found = run(compiles)
    assert_close(found, run(None))


@pytest.mark.parametrize(("way", "times"), [("loop", 1), ("model", 3)])
def test_lightning_with_validation_and_ragged_batches(way, times, tmp_path):
    def run(compiles):
        trainer = train(tmp_path / str(compiles), compiles, examples=84, epochs=2)
        checkpoint = torch.load(trainer.checkpoint_callback.best_model_path)
        return trainer.callback_metrics, checkpoint["state_dict"]

    train = training_of("lightning_module")
    with compiling(times):  # A model's validation compiles at the first size and then at any.
        found = run(way)
    assert_close(found, run(None))
