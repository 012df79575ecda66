"""The recorder for a step, whose state is real tensors and whose Python runs for real."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import Node

from torchweft.capture.recorder import Recorder, tensors_in
from torchweft.capture.step.collectives import Collective
from torchweft.capture.step.origins import user_line
from torchweft.capture.step.scalars import Scalars
from torchweft.capture.step.state import State
from torchweft.capture.tracing import Tracer
from torchweft.core import graph as aten_graph
from torchweft.core import private
from torchweft.core.errors import Untraceable
from torchweft.core.graph import TensorType
from torchweft.core.options import Options

aten = torch.ops.aten
_WINDS = (torch.get_rng_state, torch.set_rng_state)
_WINDS_GPU = (torch.cuda.get_rng_state, torch.cuda.set_rng_state)


class StepRecorder(Recorder):
    def __init__(
        self, fake_mode: Any, options: Options, tracer: Tracer, scalars: Scalars, state: State
    ) -> None:
        super().__init__(fake_mode, options, tracer)
        self.scalars, self.state, self.move_to = scalars, state, tracer.dispatch_at
        self.real_inputs: dict[Node, Tensor] = {}
        self.rebound: dict[int, Tensor] = {}
        """By the `id` of a real tensor, the fake that was assigned to its `data`."""
        self._random_states: dict[int, tuple[Tensor, int, Node]] = {}
        self._roles: dict[int, Any] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        observer = sys.getprofile()
        sys.setprofile(None)
        try:
            if observer and op.namespace != "prim" and private.current_autograd_node() is None:
                self.move_to(user_line(sys._getframe()))
            return super().__torch_dispatch__(op, types, args, kwargs)
        finally:
            sys.setprofile(observer)

    @contextlib.contextmanager
    def catching_rebinds(self) -> Iterator[None]:
        """No operator sees `tensor.data = fake`, which would ruin the user's tensor."""
        plain, thread = inspect.getattr_static(Tensor, "data"), threading.get_ident()

        def assign(tensor: Tensor, value: Tensor) -> None:
            if threading.get_ident() != thread:
                plain.__set__(tensor, value)
            elif isinstance(tensor, private.FakeTensor):
                plain.__set__(tensor, value.detach())
            else:
                self._rebind(tensor, value.detach())

        with mock.patch.object(Tensor, "data", property(plain.__get__, assign)):
            yield

    def _rebind(self, tensor: Tensor, value: Tensor) -> None:
        if TensorType.of(self.fake_of(tensor)) != TensorType.of(value):
            raise Untraceable(
                "the step assigns `data` of another shape, layout or type. Use `copy_`, "
                "or do that outside the step"
            )
        self.rebound[id(tensor)] = value

    def fake_of(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self.rebound:
            return self.rebound[id(tensor)]
        if isinstance(tensor, private.FakeTensor) or id(tensor) in self.lifted:
            return super().fake_of(tensor)
        if tensor.grad_fn is not None:
            raise Untraceable(
                "the step uses a tensor whose autograd history began outside it. "
                "Detach the tensor, or compute it inside the step"
            )
        self.state.reach(tensor, "a tensor")
        fake = super().fake_of(tensor)
        self.real_inputs[self.storages.of(fake).root] = tensor
        return fake

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten._local_scalar_dense.default:
            value = self.scalars.item(self.storages.read(args[0]), self._real_with_role)
            if value is not None:
                return value
        if op.namespace == "c10d":
            return self._collective(op, args, kwargs)
        return super()._dispatch(op, args, kwargs)

    def _collective(self, op: Any, args: Any, kwargs: Any) -> Any:
        written, operands = tensors_in(args[0]), self._operands(tensors_in((args, kwargs)))
        kind = tuple(map(TensorType.of, written))
        values = self.effects.call(Collective(op, args, kwargs), operands, {}, kind)
        for tensor, value in zip(written, values, strict=True):
            self.storages.write(tensor, value)
        return op(*args, **kwargs)

    def _real_with_role(self, node: Node) -> tuple[Tensor, Any]:
        """An optimizer's counters go in step, so those of one name are one number to the host."""
        tensor = self.real_inputs[node]
        if id(tensor) not in self._roles:
            for optimizer in self.state.optimizers:
                for entries in optimizer.state.values():
                    self._roles.update(
                        (id(value), (id(optimizer), name)) for name, value in entries.items()
                    )
        return tensor, self._roles.setdefault(id(tensor), None)

    def perform(
        self, effect: Callable[..., Any], *operands: Tensor, like: Tensor | None = None
    ) -> Tensor | None:
        """Makes a call of a Python function an ordered node. Its result is `like` this tensor."""
        nodes = [self.storages.read(self.fake_of(operand)) for operand in operands]
        if like is None:
            self.effects.call(effect, nodes, {}, None)
            return None
        result = torch.empty_like(like)
        self.storages.write(result, *self.effects.call(effect, nodes, {}, TensorType.of(result)))
        return result

    def on_random_state(self, state: Tensor, is_restored: bool, gpu: int | None) -> None:
        """A checkpoint winds the generators back to draw the same numbers again."""
        (save, restore), which = (_WINDS, ()) if gpu is None else (_WINDS_GPU, (gpu,))
        if not is_restored:
            kind = TensorType.of(state)
            self._random_states[id(state)] = (
                state,
                self.draws,
                self.effects.call(save, which, {}, kind)[0],
            )
        elif id(state) in self._random_states:
            _, self.draws, node = self._random_states[id(state)]
            self.effects.call(restore, (node, *which), {}, None)
        else:
            raise Untraceable(
                "the step sets the state of PyTorch's generator. Do that before the step"
            )

    def drop_unneeded_random_states(self) -> None:
        """They matter only to numbers that PyTorch itself draws."""
        effects = self.graph.find_nodes(op="call_function", target=aten_graph.ordered)
        winding = [node for node in effects if node.args[1] in _WINDS + _WINDS_GPU]
        for node in reversed(winding) if len(winding) == len(effects) else ():
            for user in list(node.users):
                user.replace_all_uses_with(node.args[0])
                self.graph.erase_node(user)
            self.graph.erase_node(node)
