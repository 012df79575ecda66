"""Weft, installed away from its checkout, trains. The environment lends its dependencies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TRAINS = """
import importlib.metadata, sys, torch, torchweft
(backend,) = next(importlib.metadata.distributions(path=sys.argv[1:])).entry_points.select(
    group="torch_dynamo_backends", name="weft"
)
assert torchweft.__file__.startswith(sys.argv[1])
weight, x = torch.zeros(8, requires_grad=True), torch.randn(8)
loss_of = torch.compile(lambda w: (w - x).square().sum(), backend=backend.load())
for _ in range(30):
    weight.data -= 0.25 * torch.autograd.grad(loss_of(weight), weight)[0]
torch.testing.assert_close(weight, x)
assert torchweft.explain().kernels
"""


def run(*command, **settings):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **settings).stdout


def files_in(package):
    files = (file for file in package.rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {file.relative_to(package) for file in files}


def wheel_of(project):
    run(sys.executable, "-m", "build", "--no-isolation", project)  # By way of the source archive.
    (wheel,) = project.glob("dist/*.whl")
    return wheel


def git_url_of(project):
    git = "git", "-c", "user.name=test", "-c", "user.email=test", "-c", "commit.gpgsign=false"
    for action in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Everything"]):
        run(*git, *action, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("source_of", [wheel_of, pytest.param(git_url_of, marks=pytest.mark.long)])
def test_an_installed_copy_is_complete_and_trains(source_of, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", project / "src", ignore=leftovers)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, source_of(project))
    shutil.rmtree(project)

    installed = files_in(site / "torchweft")
    assert installed == files_in(ROOT / "src" / "torchweft") and Path("py.typed") in installed
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    if source_of is wheel_of:
        assert "matched eager" in run(sys.executable, site / "bin" / "torchweft", "doctor", **away)
    else:
        run(sys.executable, "-c", TRAINS, site, **away)
