import uuid

import pytest


@pytest.fixture(autouse=True)
def no_programs_yet(no_cached_programs_with_patches, monkeypatch):
    """Weft's variables are part of every key. The kernels stay, as they are slow to build."""
    monkeypatch.setenv("TORCHWEFT_CACHE_PROGRAMS", "1")
    monkeypatch.setenv("TORCHWEFT_TEST", uuid.uuid4().hex)
