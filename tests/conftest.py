import gc
import os
import tempfile

import pytest
import torch

if not torch.cuda.is_available():  # Triton reads this once, when Dynamo imports it.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    """Give the run an empty kernel cache. xdist workers inherit it through the environment."""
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


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
