"""The recorder for a whole step, whose state is real tensors that the step's Python finds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchweft.compat import private
from torchweft.core import graph as aten_graph
from torchweft.core.errors import Untraceable
from torchweft.core.graph import TensorType
from torchweft.core.options import Options
from torchweft.frontend.snapshot.state import State
from torchweft.frontend.tape.scalars import Scalars
from torchweft.frontend.tracing.python import PythonRecorder
from torchweft.frontend.tracing.tracer import Tracer
from torchweft.saving.assembly import require_plain

aten = torch.ops.aten


class StepRecorder(PythonRecorder):
    def __init__(
        self, fake_mode: Any, options: Options, tracer: Tracer, scalars: Scalars, state: State
    ) -> None:
        super().__init__(fake_mode, options, tracer)
        self._state, self.read_count = state, lambda node: scalars.item(node, self._with_role)
        self.inputs: dict[Node, tuple[Tensor, Tensor]] = {}
        """The real tensor and the fake of each placeholder."""
        self.rebound: dict[int, Tensor] = {}
        """By the `id` of a real tensor, the fake that was assigned to its `data`."""
        self.literals: set[int] = set()
        """The `id` of each real tensor that the step has made from Python's data."""
        self._roles: dict[int, Any] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.lift_fresh.default:
            self.literals.add(id(args[0]))
        with private.disable_functions():
            return super().__torch_dispatch__(op, types, args, kwargs)

    def fake_of(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self.rebound:
            return self.rebound[id(tensor)]
        if isinstance(tensor, private.FakeTensor) or id(tensor) in self.lifted:
            return super().fake_of(tensor)
        if tensor.grad_fn is not None:
            raise Untraceable("it uses a tensor whose graph began outside the step. Detach it")
        self._state.reach(tensor, "constant")
        require_plain(tensor, self._state.tensors[id(tensor)][1])
        fake = super().fake_of(tensor)
        self.inputs[self.storages.of(fake).root] = tensor, fake
        return fake

    def item(self, tensor: Tensor) -> Any:
        """Its value as a symbol, if the host can compute that before the program runs."""
        return self.read_count(self.storages.read(self.fake_of(tensor)))

    def _with_role(self, node: Node) -> tuple[Tensor, Any]:
        """An optimizer's counts go in step, so those of one name are one number to the host."""
        tensor = self.inputs[node][0]
        for n, optimizer in enumerate(self._state.optimizers * (id(tensor) not in self._roles)):
            for own in optimizer.state.values():
                self._roles.update((id(x), (n, name)) for name, x in own.items())
        return tensor, self._roles.setdefault(id(tensor), None)

    def rebind(self, tensor: Tensor, value: Tensor) -> None:
        """`tensor.data = value`, for a real tensor."""
        if TensorType.of(self.fake_of(tensor)) != TensorType.of(value):
            raise Untraceable("it assigns `data` of another shape, layout or type. Use `copy_`")
        self.rebound[id(tensor)] = value

    def save_random_state(self, state: Tensor) -> tuple[int, Node]:
        (node,) = self.effects.call(torch.get_rng_state, (), {}, TensorType.of(state))
        return self.draws, node

    def restore_random_state(self, saved: tuple[int, Node]) -> None:
        self.draws, node = saved
        self.effects.call(torch.set_rng_state, (node,), {}, None)

    def finish_random_numbers(self) -> bool:
        """Says whether a call draws a seed, as the live step does before any random numbers."""
        effects = self.graph.find_nodes(op="call_function", target=aten_graph.ordered)
        winding = [x for x in effects if x.args[1] in (torch.get_rng_state, torch.set_rng_state)]
        operators = (x.args[1] for x in effects)
        operators = (x.op if isinstance(x, aten_graph.OnCopies) else x for x in operators)
        draws = any(torch.Tag.nondeterministic_seeded in getattr(x, "tags", ()) for x in operators)
        # The generator's state matters only to numbers that PyTorch itself draws.
        for node in reversed(winding) if len(winding) == len(effects) else ():
            for user in list(node.users):
                user.replace_all_uses_with(node.args[0])
                self.graph.erase_node(user)
            self.graph.erase_node(node)
        ours = self.graph.find_nodes(op="call_function", target=aten_graph.uniform)
        return bool(ours) or (draws and not self.options.eager_random)
