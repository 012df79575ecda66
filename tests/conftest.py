import os
import tempfile
from dataclasses import replace

import pytest
import torch
from idle_work import skip_idle_work

os.environ.setdefault("TORCHWEFT_VERIFY", "1")
if not torch.cuda.is_available():  # Triton reads this once, when Dynamo imports it.
    os.environ["TRITON_INTERPRET"] = "1"

# `make test` leaves out the tests with these marks.
MARKS = (
    "long: run by `make test-long`",
    "browser: needs chromium; run by `make test-browser`",
    "cubins: run by `make test-cubins`",
    "arm: needs qemu and a compiler for Arm; run by `make test-arm`",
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
    skip_idle_work()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def no_cached_programs(monkeypatch):
    """For a test that must see Weft trace and compile."""
    monkeypatch.setenv("TORCHWEFT_CACHE_PROGRAMS", "0")


@pytest.fixture(autouse=True)
def no_cached_programs_with_patches(request):
    """No key shows that a test has replaced a part of Weft."""
    if "monkeypatch" in request.fixturenames:
        request.getfixturevalue("no_cached_programs")


@pytest.fixture(autouse=True)
def distributions_check_their_arguments():
    """The first `torch.compile` of a process turns that off, for eager too."""
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture
def describe_processor(monkeypatch):
    """Makes the passes see a processor with just these extensions. Kernels are built as ever."""
    from torchweft.targets.cpu.machine import Cpu

    def describe(extensions):
        def described(processor, *rest):
            return of(replace(processor, identity=extensions), *rest)

        monkeypatch.setattr(Cpu, "of", described)

    of = Cpu.of
    return describe


@pytest.fixture
def two_ice_lake_cores(monkeypatch):
    """For tests of an arena's size, which includes a few times the L2 cache for each thread."""
    monkeypatch.setenv("TORCHWEFT_L1_KB", "48")
    monkeypatch.setenv("TORCHWEFT_L2_KB", "1280")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)
