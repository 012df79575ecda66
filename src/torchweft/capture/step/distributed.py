"""Stands in for the forward and the reducer of `DistributedDataParallel` while a step runs.

DDP's own reducer is C++ that no trace sees, and it chooses its buckets from the order of one
backward. These buckets depend on the model alone, and traced and eager calls run the same code. So
every rank issues the same collectives, whether it is compiling, compiled or left to PyTorch.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only

from torchweft.capture.step import private_ddp
from torchweft.core.errors import CaptureError, WeftError

_USE_THE_BACKEND = "Use torchweft.compile on the model instead, which leaves DDP as it is"
# The communication hooks that only choose the type in which gradients travel.
_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
_WIRE_TYPES = {
    f"{_HOOKS}.allreduce_hook": None,
    f"{_HOOKS}.fp16_compress_hook": torch.float16,
    f"{_HOOKS}.bf16_compress_hook": torch.bfloat16,
}


class Perform(Protocol):
    """Calls `effect` now, or makes it an ordered node. It returns a tensor `like` this, or None."""

    def __call__(
        self, effect: Callable[..., Any], *operands: Tensor, like: Tensor | None = None
    ) -> Any: ...


def perform_now(effect: Callable[..., Any], *operands: Tensor, like: Tensor | None = None) -> Any:
    return effect(*operands)


@contextlib.contextmanager
def data_parallel(owners: Sequence[Any], perform: Perform) -> Iterator[None]:
    roots = [owner for owner in owners if isinstance(owner, torch.nn.Module)]
    modules = dict.fromkeys(module for root in roots for module in root.modules())
    fsdp = sys.modules.get("torch.distributed.fsdp")  # It is slow to import.
    with contextlib.ExitStack() as stack:
        for module in modules:
            if isinstance(module, DistributedDataParallel):
                stack.enter_context(_Replica(module, perform).standing_in())
            elif fsdp and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel):
                raise CaptureError(
                    "compile_step cannot take a model under FSDP. Call compile(backend='weft') on "
                    "its blocks instead."
                )
        yield


class _Network:
    """All that a replica says to the other ranks."""

    @staticmethod
    def start_sum(flat: Tensor, group: Any) -> Callable[[], Tensor]:
        """Gives a function that waits for the sum."""
        work: Any = dist.all_reduce(flat, group=group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return flat

        return wait

    @staticmethod
    def broadcast(flat: Tensor, group: Any) -> Tensor:
        dist.broadcast(flat := flat.clone(), group=group, group_src=0)
        return flat


def as_if_all_ranks_were_this_one() -> contextlib.AbstractContextManager[Any]:
    """Replicas send nothing meanwhile, so a rank may repeat a step as often as it likes."""
    return mock.patch.multiple(
        _Network,
        start_sum=lambda flat, group: lambda: flat * group.size(),
        broadcast=lambda flat, group: flat.clone(),
    )


class _Bucket:
    """Gradients that travel together, followed by marks of which of them this rank has."""

    def __init__(self, ddp: DistributedDataParallel, parameters: dict[str, Tensor]) -> None:
        self.parameters, self._ddp = parameters, ddp
        self._sizes = [parameter.numel() for parameter in parameters.values()]
        self._in_flight: Any = None

    def send(self, perform: Perform) -> None:
        self._group, wire_type = _route(self._ddp)
        parts, has_gradient = [], []
        for name, parameter in self.parameters.items():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if gradient.is_sparse:
                raise CaptureError(f"`{name}` has a sparse gradient. {_USE_THE_BACKEND}.")
            parts.append(gradient.to(wire_type or parameter.dtype).flatten() / self._group.size())
            has_gradient.append(parameter.grad is not None)
        # Being a constant of its own, this also keeps two equal buckets from sharing memory.
        marks = torch.tensor([[has, not has] for has in has_gradient]).to(parts[0]).flatten()
        self._message = torch.cat([*parts, marks])
        perform(self.start_all_reduce, self._message)

    def receive(self, perform: Perform) -> None:
        total = perform(self.wait_for_all_reduce, like=self._message)
        del self._message
        means = total[: sum(self._sizes)].split(self._sizes)
        for parameter, mean in zip(self.parameters.values(), means, strict=True):
            if parameter.grad is not None:
                parameter.grad.copy_(mean.view(parameter.shape))

    def start_all_reduce(self, flat: Tensor) -> None:
        self._in_flight = _Network.start_sum(flat, self._group)

    def wait_for_all_reduce(self) -> Tensor:
        wait, self._in_flight = self._in_flight, None
        total = wait()
        private_ddp.reset_reducer(self._ddp)  # Every rank alike, not only one that has traced.
        if _may_skip_parameters(self._ddp):
            disputed = total[sum(self._sizes) :].view(-1, 2).all(1).tolist()
            if names := [name for name, x in zip(self.parameters, disputed, strict=True) if x]:
                raise WeftError(
                    f"`{names[0]}` has a gradient on some ranks only, and compile_step needs "
                    f"every rank to leave the same parameters unused. {_USE_THE_BACKEND}."
                )
        return total


class _Replica:
    """One rank's side of one DDP module, for one call or one trace of a step."""

    def __init__(self, ddp: DistributedDataParallel, perform: Perform) -> None:
        self._ddp, self._perform = ddp, perform
        self._buckets = [_Bucket(ddp, parameters) for parameters in _bucketed(ddp)]
        self._is_armed = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._ready: set[str] = set()
        self._sent, self._will_finish = 0, False

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        ddp = self._ddp
        private_ddp.reset_reducer(ddp)  # A forward outside the step may have left it waiting.
        with contextlib.ExitStack() as stack:
            for bucket in self._buckets:
                for name, parameter in bucket.parameters.items():
                    with torch.inference_mode(False):
                        accumulator = torch.autograd.graph.get_gradient_edge(parameter).node
                    hook = functools.partial(self._gradient_is_ready, name)
                    stack.callback(accumulator.register_hook(hook).remove)
            stack.enter_context(private_ddp.without_communication(ddp, self._before, self._after))
            yield

    def _before(self, *args: Any, **kwargs: Any) -> Any:
        ddp = self._ddp
        if feature := private_ddp.special_feature(ddp):
            raise CaptureError(f"compile_step cannot use DDP's {feature}. {_USE_THE_BACKEND}.")
        _route(ddp)
        if ddp.will_sync_module_buffers():
            self._broadcast_buffers()
        if not ddp.device_ids:
            return args, kwargs
        device = torch.device(ddp.device_type, ddp.device_ids[0])
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))

    def _after(self, output: Any) -> Any:
        ddp = self._ddp
        ddp.require_forward_param_sync = torch.is_grad_enabled() and ddp.require_backward_grad_sync
        self._is_armed |= ddp.require_forward_param_sync
        # These are reached before any backward that a checkpoint runs inside the outermost one.
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.grad_fn:
                tensor.grad_fn.register_prehook(self._finish_with_this_backward)
        return output

    @torch.no_grad()
    def _broadcast_buffers(self) -> None:
        ddp, alike = self._ddp, defaultdict(list)
        for name, buffer in ddp.module.named_buffers():
            if name not in ddp.parameters_to_ignore:
                alike[buffer.dtype, buffer.device].append(buffer)

        def broadcast(flat: Tensor) -> Tensor:
            return _Network.broadcast(flat, ddp.process_group)

        for buffers in alike.values():
            own = torch.cat([buffer.flatten() for buffer in buffers])
            values = self._perform(broadcast, own, like=own).split([b.numel() for b in buffers])
            with private_ddp.keeping_versions(tuple(buffers)):  # A backward may have saved them.
                for buffer, value in zip(buffers, values, strict=True):
                    buffer.copy_(value.view(buffer.shape))

    def _finish_with_this_backward(self, *_: Any) -> None:
        if self._is_armed and not self._will_finish:
            self._will_finish = True
            private_ddp.after_backward(self._finish)

    @torch.no_grad()
    def _gradient_is_ready(self, name: str, *_: Any) -> None:
        if not self._is_armed:
            return
        self._finish_with_this_backward()
        if any(name in bucket.parameters for bucket in self._buckets[: self._sent]):
            raise CaptureError(
                f"`{name}` got more gradient after it was sent to the other ranks. Give DDP "
                "static_graph=True, or checkpoint with use_reentrant=False."
            )
        self._ready.add(name)
        # A static graph may add to a gradient many times, so nothing leaves before the end.
        for bucket in () if self._ddp.static_graph else self._buckets[self._sent :]:
            if not self._ready.issuperset(bucket.parameters):
                break
            bucket.send(self._perform)
            self._sent += 1

    @torch.no_grad()
    def _finish(self) -> None:
        ready, unsent = self._ready, self._buckets[self._sent :]
        self._start_afresh()
        if not ready:  # Such as `torch.autograd.grad` for a penalty.
            return
        self._is_armed = False
        unused = [name for bucket in unsent for name in bucket.parameters if name not in ready]
        if unused and not _may_skip_parameters(self._ddp):
            raise CaptureError(
                f"`{unused[0]}` got no gradient. Freeze it before wrapping the model, or give DDP "
                "find_unused_parameters=True."
            )
        for bucket in unsent:
            bucket.send(self._perform)
        for bucket in self._buckets:
            bucket.receive(self._perform)


def _may_skip_parameters(ddp: DistributedDataParallel) -> bool:
    return ddp.find_unused_parameters or ddp.static_graph


def _route(ddp: DistributedDataParallel) -> tuple[Any, torch.dtype | None]:
    """The group that averages the gradients, and the type in which they travel."""
    for hook, group in private_ddp.communication_hooks(ddp):
        name = f"{hook.__module__}.{hook.__qualname__}"
        if name not in _WIRE_TYPES:
            raise CaptureError(
                f"compile_step cannot use the communication hook `{hook.__qualname__}`. "
                f"{_USE_THE_BACKEND}."
            )
        return group or dist.group.WORLD, _WIRE_TYPES[name]
    return ddp.process_group, None


def _bucketed(ddp: DistributedDataParallel) -> list[dict[str, Tensor]]:
    """Last parameter first, as a backward tends to reach them."""
    buckets: list[dict[str, Tensor]] = []
    kind, size = None, 0
    for name, parameter in reversed(list(ddp.module.named_parameters())):
        if not parameter.requires_grad or name in ddp.parameters_to_ignore:
            continue
        if kind != (parameter.dtype, parameter.device) or size >= ddp.bucket_bytes_cap:
            kind, size = (parameter.dtype, parameter.device), 0
            buckets.append({})
        buckets[-1][name] = parameter
        size += parameter.nbytes
    return buckets
