"""With a GPU these tests use it. Without one, Triton's interpreter runs the same kernels."""

from dataclasses import replace

import pytest
import torch
from simulated import simulating

from torchweft.frontend.backend import backend


@pytest.fixture(scope="session", autouse=True)
def backend_by_name():
    """`make test-gpu` runs from a checkout, which has no entry point."""
    if "weft" not in torch.compiler.list_backends():
        torch._dynamo.register_backend(backend, "weft")


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """It would compute every integer twice, for an overflow check that it then never makes."""
    builder = pytest.importorskip("triton.runtime.interpreter").interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


@pytest.fixture(autouse=True)
def language_patched_once_a_launch(monkeypatch):
    """The interpreter would search Triton's modules again at each call of a helper in a kernel."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        is_new = function.__module__ not in modules
        modules.add(function.__module__)
        return patch(function) if is_new else None

    def launch_afresh(*args, **kwargs):
        modules.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture
def device(monkeypatch):
    """Where Triton's kernels run, which is also made the default device."""
    if not torch.cuda.is_available():
        monkeypatch.setenv("TORCHWEFT_TRITON_DEVICE", "cpu")
        yield "cpu"
        return
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")  # So that Weft raises where the CPU does.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.device("cuda"):
        yield "cuda"


@pytest.fixture
def simulated(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("it needs Triton's interpreter, and Triton has been set up for the GPU")
    with simulating(monkeypatch) as gpu:
        yield gpu


@pytest.fixture
def second_device(request):
    """A device with a target, other than the host."""
    return "cuda" if torch.cuda.is_available() else request.getfixturevalue("simulated").device
