import gc
import os
import tempfile
from unittest import mock

import pytest
import torch

if not torch.cuda.is_available():  # Triton reads this once, when Dynamo imports it.
    os.environ["TRITON_INTERPRET"] = "1"

# `make test` leaves out the tests with these marks.
MARKS = (
    "long: run by `make test-long`",
    "browser: needs chromium; run by `make test-browser`",
    "cubins: run by `make test-cubins`",
    "other_width: built for another vector width; run by `make test-processors`",
)


def pytest_configure(config):
    """Give the run an empty kernel cache. xdist workers inherit it through the environment."""
    for mark in MARKS:
        config.addinivalue_line("markers", mark)
    if hasattr(config, "workerinput"):
        return
    cache = tempfile.TemporaryDirectory(prefix="torchweft-tests-")
    environment = pytest.MonkeyPatch()
    environment.setenv("TORCHWEFT_CACHE_DIR", cache.name)
    config.add_cleanup(cache.cleanup)
    config.add_cleanup(environment.undo)


def pytest_collection_finish():
    """The imports leave many objects, which every full collection would walk again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    """Triton's bindings report as a leak whatever is still frozen when Python exits."""
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def untimed_guards():
    """After each compilation Dynamo floods the processor's caches, to time its guards for a log."""
    with mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0):
        yield


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def two_ice_lake_cores(monkeypatch):
    """For tests of an arena's size, which includes a few times the L2 cache for each thread."""
    monkeypatch.setenv("TORCHWEFT_L1_KB", "48")
    monkeypatch.setenv("TORCHWEFT_L2_KB", "1280")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)
