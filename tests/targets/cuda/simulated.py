"""A GPU that needs no hardware: the `meta` device, given values and the rules of `cuda_model`."""

import contextlib

import torch
from cuda_model import GARBAGE, Cuda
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
from torchweft.core import drivers
from torchweft.core.drivers import CudaDriver, Driver
from torchweft.frontend.tape import modes

aten = torch.ops.aten
META = torch.device("meta")
CHECKED_ON_THE_HOST = (aten.linalg_matrix_exp.default, aten._linalg_check_errors.default)


def cross_entropy(logits, labels):
    """On `meta`, PyTorch's own has no derivative."""
    return aten.nll_loss_forward(logits.log_softmax(1), labels, None, 1, -100)[0]


class SimulatedGpu(CudaDriver):
    """The real driver, on a model of `torch.cuda`. `log` lists what Weft asks of it."""

    def __init__(self):
        super().__init__("meta")
        self.cuda = Cuda()
        self.log, self.generator = self.cuda.log, self.cuda.default_generators[0]
        self.operators = []
        """Those that PyTorch has launched, outside any graph."""

    def memory(self, tensor):
        """A host tensor over the memory of a tensor on the device; a copy of any other."""
        with _disable_current_modes():
            if not tensor.is_meta:
                return tensor.detach().clone()
            block = self.cuda.block_of(tensor.untyped_storage()).untyped_storage()
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return torch.empty(0, dtype=tensor.dtype).set_(block, *layout)

    @contextlib.contextmanager
    def current(self):
        with private.without_function_modes(), Addresses(self):  # A tape runs with all modes off.
            yield

    def launch(self, kernel, programs, warps, arguments):
        self.log.append("launch")
        arguments = tree_map_only(Tensor, self.memory, arguments)
        self.cuda.enqueue(lambda: Driver.launch(self, kernel, programs, warps, arguments))

    def upload(self, vector):
        self.log.append(f"upload {vector.numel()} {vector.dtype}")
        return super().upload(vector)

    def start_download(self, vector):
        self.log.append(f"download {vector.numel()} {vector.dtype}")
        return super().start_download(vector)

    def _pinned_like(self, vector):
        return torch.full((vector.nbytes,), GARBAGE, dtype=torch.uint8).view(vector.dtype)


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
        if is_traced or not is_ours or torch._C._meta_in_tls_dispatch_include():
            return op(*args, **kwargs)
        if op.overloadpacket is aten.to:  # Below autograd, it comes here whole.
            with self:
                return op.decompose(*args, **kwargs)
        is_setting = op.overloadpacket is aten.set_ or torch.Tag.inplace_view in op.tags
        if op.is_view or "empty" in op.__name__ or is_setting:
            gpu.memory(tree_leaves(result := op(*args, **kwargs))[0])  # It is allocated now.
            return result
        if not all(x.is_meta for x in tensors if x.dim()):
            gpu.cuda.require_no_capture("a copy to or from pageable memory")
        gpu.operators += [] if gpu.cuda.capture else [op]
        host_args, host_kwargs = tree_map_only(Tensor, gpu.memory, (args, kwargs))
        if kwargs.get("device") == META:
            host_kwargs["device"] = "cpu"
        elif op is aten._local_scalar_dense.default or kwargs.get("device"):
            gpu.cuda.stream.synchronize()
            return op(*host_args, **host_kwargs)
        if op is aten.copy_.default and not args[0].is_meta:
            gpu.cuda.enqueue(lambda: args[0].copy_(host_args[1]))
            if args[2:] != (True,):
                gpu.cuda.stream.synchronize()
            return args[0]
        if op in CHECKED_ON_THE_HOST:
            gpu.cuda.stream.synchronize()
        result = op(*args, **kwargs)
        places = [x if x is None else gpu.memory(x) for x in tree_leaves(result)]
        draws = torch.Tag.nondeterministic_seeded in op.tags
        seeds = gpu.cuda.reserve_random_numbers() if draws else [0]

        def run():
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seeds[-1])
                values = tree_leaves(op(*host_args, **host_kwargs))
            for place, value in zip(places, values, strict=True):
                if place is not None and not op._schema.is_mutable:
                    place.copy_(value)

        gpu.cuda.enqueue(run)
        return result


@contextlib.contextmanager
def simulating(monkeypatch):
    gpu = SimulatedGpu()
    monkeypatch.setenv("TORCHWEFT_TRITON_DEVICE", "meta")
    monkeypatch.setattr(drivers, "cuda", gpu.cuda)
    monkeypatch.setattr(drivers, "for_device", lambda x: gpu if x == "meta" else Driver(x))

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
