"""A GPU that needs no hardware: the `meta` device, with memory of its own and a lazy stream.

Nothing on the stream runs until the host waits for it, and fresh memory holds NaN, so a value that
is read too early is wrong. A recording keeps the memory that it saw, as a CUDA graph does.
"""

import contextlib

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from torchweft.compat import private
from torchweft.core.drivers import Driver
from torchweft.frontend.tape import modes

aten = torch.ops.aten
META = torch.device("meta")


def cross_entropy(logits, labels):
    """On `meta`, PyTorch's own has no derivative."""
    return aten.nll_loss_forward(logits.log_softmax(1), labels, None, 1, -100)[0]


class Recording:
    def __init__(self, gpu, work):
        self.gpu, self.work = gpu, work

    def replay(self):
        self.gpu.log.append("replay")
        self.gpu.queue += self.work


class SimulatedGpu(Driver):
    """`log` lists what Weft asks of it."""

    def __init__(self):
        super().__init__("meta")
        self.log, self.queue, self.current_stream = [], [], 0
        self.is_recording = False
        self.storages = {}

    def memory(self, tensor):
        """A host tensor over the memory of a tensor on the device; a copy of any other."""
        with _disable_current_modes():
            if not tensor.is_meta:
                return tensor.detach().clone()
            storage = tensor.untyped_storage()
            if storage._cdata not in self.storages:
                fresh = torch.full((storage.nbytes(),), 255, dtype=torch.uint8)
                self.storages[storage._cdata] = storage, fresh.untyped_storage()
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return torch.empty(0, dtype=tensor.dtype).set_(
                self.storages[storage._cdata][1], *layout
            )

    def synchronise(self):
        assert not self.is_recording, "a recording cannot wait"
        work, self.queue = self.queue, []
        with _disable_current_modes(), Driver.current(self), torch.no_grad():
            for action in work:
                action()

    @contextlib.contextmanager
    def current(self):
        with private.without_function_modes(), Addresses(self):  # A tape runs with all modes off.
            yield

    def launch(self, kernel, programs, warps, arguments):
        self.log.append("launch")
        arguments = tree_map_only(Tensor, self.memory, arguments)
        self.queue.append(lambda: Driver.launch(self, kernel, programs, warps, arguments))

    def upload(self, vector):
        assert not self.is_recording, "a recording would keep this one value"
        self.log.append(f"upload {vector.numel()} {vector.dtype}")
        return aten._to_copy(vector, device=META)

    def start_download(self, vector):
        assert not self.is_recording
        self.log.append(f"download {vector.numel()} {vector.dtype}")
        source, arrival = self.memory(vector), self.memory(torch.empty_like(vector))
        self.queue.append(lambda: arrival.copy_(source))
        return arrival, lambda: (self.log.append("wait"), self.synchronise())

    def stream(self):
        return self.current_stream

    def record(self, work, after):
        log, queue = self.log, self.queue
        self.log, self.queue, self.is_recording = [], [], True
        work()
        recording = Recording(self, self.queue)
        self.log, self.queue, self.is_recording = [*log, "record"], queue, False
        return recording


class Addresses(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is Tensor.data_ptr and args[0].is_meta:
            return self.gpu.memory(args[0]).data_ptr()
        return function(*args, **(kwargs or {}))


class Operators(TorchDispatchMode):
    """Gives PyTorch's own operators their values on the device."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    @classmethod
    def is_infra_mode(cls):
        return True  # Dynamo compiles nothing under any other kind of mode.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        gpu, kwargs = self.gpu, kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_traced = (
            any(isinstance(x, FakeTensor) for x in tensors) or torch._guards.active_fake_mode()
        )
        is_ours = any(x.is_meta for x in tensors) or kwargs.get("device") == META
        has_no_values = op.is_view or "empty" in op.__name__ or torch.Tag.inplace_view in op.tags
        if is_traced or has_no_values or not is_ours or torch._C._meta_in_tls_dispatch_include():
            return op(*args, **kwargs)
        host_args, host_kwargs = tree_map_only(Tensor, gpu.memory, (args, kwargs))
        if kwargs.get("device") == META:
            host_kwargs["device"] = "cpu"
        elif op is aten._local_scalar_dense.default or kwargs.get("device"):
            gpu.synchronise()
            return op(*host_args, **host_kwargs)
        if op is aten.copy_.default and not args[0].is_meta:
            gpu.synchronise()
            return args[0].copy_(host_args[1])
        result = op(*args, **kwargs)
        places = [x if x is None else gpu.memory(x) for x in tree_leaves(result)]

        def run():
            for place, value in zip(
                places, tree_leaves(op(*host_args, **host_kwargs)), strict=True
            ):
                if place is not None and not op._schema.is_mutable:
                    place.copy_(value)

        gpu.queue.append(run)
        return result


@contextlib.contextmanager
def simulating(monkeypatch):
    gpu = SimulatedGpu()
    monkeypatch.setenv("TORCHWEFT_TRITON_DEVICE", "meta")
    monkeypatch.setattr("torchweft.core.drivers.for_device", lambda device: gpu)

    # A session would take `Operators` for a user's mode: defer nothing under it, and lift it.
    @contextlib.contextmanager
    def clean_slate(*args):
        with modes.clean_slate(*args), Operators(gpu):
            yield

    def count_of_other_modes():
        return sum(type(mode) is not Operators for mode in _get_current_dispatch_mode_stack())

    monkeypatch.setattr("torchweft.frontend.tape.tape.clean_slate", clean_slate)
    monkeypatch.setattr("torchweft.compat.private.dispatch_mode_count", count_of_other_modes)
    with Operators(gpu):
        yield gpu
