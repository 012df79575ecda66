"""Records what a program does to fake tensors as a functional ATen graph.

It sits below autograd and autocast, so a backward is recorded by running it, and a tensor subclass
is recorded as what it does to its inner tensors.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from torchweft.compat import private, schemas
from torchweft.compat.attributes import schema_of
from torchweft.compat.nodes import new_node
from torchweft.compat.private import FakeTensor, OpOverload
from torchweft.compat.pytree import tree_map_only
from torchweft.core import graph as aten_graph
from torchweft.core.devices import has_target
from torchweft.core.errors import Untraceable
from torchweft.core.graph import TensorType
from torchweft.core.options import Options
from torchweft.core.registry import registry
from torchweft.core.symbolic import frozen
from torchweft.frontend.tracing import resampling, shape_functions
from torchweft.frontend.tracing.aliasing import Storages, geometry
from torchweft.frontend.tracing.effects import Effects, tensor_nodes
from torchweft.frontend.tracing.layouts import as_in_eager
from torchweft.lowering.calls import workspaces_of
from torchweft.lowering.decompositions import (
    DECOMPOSITIONS,
    IN_PLACE_DECOMPOSITIONS,
    RANDOM_DECOMPOSITIONS,
    one_by_one,
)
from torchweft.lowering.table import LOWERINGS
from torchweft.lowering.values import element_type

aten = torch.ops.aten
_PLAIN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor)
_UNRECORDED_NAMESPACES = ("prim", "profiler")
_FILLS = {
    **dict.fromkeys((aten.empty_like, aten.zeros_like, aten.new_empty, aten.new_zeros), 0),
    **dict.fromkeys((aten.new_empty_strided, aten.zero), 0),
    **dict.fromkeys((aten.ones_like, aten.new_ones), 1),
}
_FILL_ARGUMENTS = {aten.full_like.default: 1, aten.fill.Scalar: 1, aten.new_full.default: 2}


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    is_nested = isinstance(value, tuple | list | dict)
    return [tensor for item in items for tensor in tensors_in(item)] if is_nested else []


def _type_of(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return tuple(map(_type_of, result))
    return TensorType.of(result) if isinstance(result, Tensor) else result


class Recorder(private.DispatchMode):
    """`tracer.tags()` gives the metadata of each new node."""

    keeps_loops = True
    """Whether its graph may hold a `scan`. If not, a recurrence is unrolled."""

    def __init__(self, fake_mode: Any, options: Options, tracer: Any) -> None:
        super().__init__()
        self.fake_mode, self.options, self.tags = fake_mode, options, tracer.tags
        self.graph = Graph()
        self.storages = Storages(self.emit)
        self.lifted: dict[int, tuple[Tensor, Tensor]] = {}
        """The real tensors that the program reached by itself, each with its fake, by `id`."""
        self.effects = Effects(self.emit, self.copy_of)
        self.draws = 0
        self.trip: tuple[Any, ...] = ()
        """In the body of a loop that draws: the last two arguments of `uniform`."""
        self.read_count: Callable[[Node], Any] = lambda node: None
        """Gives an optimizer a symbol for its count, if the host can read that beforehand."""
        self._objects: dict[int, Node] = {}
        self._inputs = itertools.count()

    def add_input(self, fake: Any, name: str = "input") -> Node:
        node = self.graph.placeholder(f"{name}{next(self._inputs)}")
        node.meta = self.tags() | {
            "type": TensorType.of(fake) if isinstance(fake, Tensor) else object
        }
        if isinstance(fake, Tensor):
            self.storages.define(fake, node)
        else:
            self._objects[id(fake)] = node
        return node

    def emit(self, target: Any, args: Sequence[Any], kind: Any, kwargs: Any = None) -> Node:
        return self.add(target, tuple(args), kwargs or {}, self.tags() | {"type": kind})

    def add(self, target: Any, args: Any, kwargs: Any, meta: dict[str, Any]) -> Node:
        name = getattr(target, "__name__", "call").partition(".")[0]
        return new_node(self.graph, "call_function", target, name, args, kwargs, meta)

    def copy_of(self, tensor: Tensor, like: Tensor | None = None) -> Node:
        kind = TensorType.of(tensor if like is None else like)
        return self.emit(aten.clone.default, [self.storages.read(tensor)], kind)

    def fake_of(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self.lifted:
            self.storages.find(tensor)
            if tensor.is_conj() or tensor.is_neg():
                raise Untraceable("a tensor is a lazily conjugated or negated view")
            with self.fake_mode:
                fake = TensorType.of(tensor).empty()
            self.lifted[id(tensor)] = tensor, fake
            self.add_input(fake, "constant").meta.pop("backward", None)
        return self.lifted[id(tensor)][1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default and type(args[0]) is FakeTensor:
            return args[0].fake_device  # C++ asks several times for each operator.
        if any(kind not in _PLAIN_TYPES for kind in types):
            return NotImplemented
        if op.namespace in _UNRECORDED_NAMESPACES or op is aten._assert_tensor_metadata.default:
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self._literal(args[0])
        real = {
            id(self.fake_of(t)): t
            for t in tensors_in((args, kwargs))
            if not isinstance(t, FakeTensor)
        }
        if not real:
            return self._dispatch(op, args, kwargs)
        result = self._dispatch(op, *tree_map_only(Tensor, self.fake_of, (args, kwargs)))
        return tree_map_only(Tensor, lambda tensor: real.get(id(tensor), tensor), result)

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        is_item = op is aten._local_scalar_dense.default
        if is_item and (value := self.read_count(self.storages.read(args[0]))) is not None:
            return value
        if not isinstance(op, OpOverload):
            if private.declared_effect(op) is None:
                raise Untraceable(f"{op.name()} holds a graph of its own")
            return self._record(op, args, kwargs)
        if op not in LOWERINGS or op in registry().lowerings:
            rewritten = self._rewritten(op, args, kwargs)
            if rewritten is not NotImplemented:
                return rewritten
        if torch.Tag.inplace_view in op.tags:
            return self._restride(op, args, kwargs)
        if schema_of(op).is_mutable:
            return self._mutate(op, args, kwargs)
        return self._record(op, args, kwargs)

    def _decomposition(self, op: OpOverload) -> Callable[..., Any] | None:
        random = {} if self.options.eager_random else RANDOM_DECOMPOSITIONS
        return registry().lowerings.get(op) or DECOMPOSITIONS.get(op) or random.get(op)

    def _rewritten(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """The result of recording the operator as others, or `NotImplemented`."""
        if resampling.is_left_whole(op, args):
            return NotImplemented
        if op.namespace == "aten" and op.__name__.startswith("_foreach_"):
            with self:
                return one_by_one(op, args, kwargs)
        if op in IN_PLACE_DECOMPOSITIONS:
            with self:
                return IN_PLACE_DECOMPOSITIONS[op](*args, **kwargs)
        decomposition = self._decomposition(op)
        is_needed = op in (aten.copy.default, aten.native_batch_norm.default)
        if decomposition and (
            is_needed or all(element_type(TensorType.of(t)) for t in tensors_in(args))
        ):
            expected = as_in_eager(op, args, shape_functions.of(op)(*args, **kwargs))
            with self:
                found = decomposition(*args, **kwargs)
                if workspaces_of(op) and found is not NotImplemented:
                    pairs = zip(found, expected, strict=True)
                    found = [torch.zeros_like(like) if x is None else x for x, like in pairs]
            if found is not NotImplemented:
                self._equate(op, expected, found)
                return expected
        with self:
            if op.namespace == "prims" and (in_aten := getattr(op, "impl_aten", None)):
                return in_aten(*args, **kwargs)
            return op.decompose(*args, **kwargs)

    def _equate(self, op: OpOverload, expected: Any, found: Any) -> None:
        """The results keep the layout and the identity that the operator itself would give them."""
        for wanted, made in zip(tensors_in(expected), tensors_in(found), strict=True):
            kind, made = TensorType.of(wanted), self.fake_of(made)
            if wanted.dtype != made.dtype or wanted.shape != made.shape:
                raise TypeError(f"the lowering of {op} gives {TensorType.of(made)}, not {kind}")
            if not self.storages.find(wanted):
                self.storages.define(wanted, self.copy_of(made, like=wanted))

    def _literal(self, tensor: Tensor) -> Tensor:
        source, result = self.fake_of(tensor), aten.lift_fresh.default(tensor)
        self.storages.define(result, self.copy_of(source, like=result))
        return result

    def _operands(self, values: Any) -> Any:
        def operand(value: Any) -> Any:
            return (
                self.storages.read(value)
                if isinstance(value, Tensor)
                else self._objects.get(id(value), value)
            )

        return map_aggregate(values, operand)

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        try:
            result = as_in_eager(op, args, shape_functions.of(op)(*args, **kwargs))
        except ZeroDivisionError as error:
            raise Untraceable(f"PyTorch cannot trace {op} on an empty tensor") from error
        is_effect = schemas.is_effect(op, args, kwargs)
        if not self._needs_node(op, args, kwargs, result, is_effect):
            return result
        kind = _type_of(result)
        if stand_in := self._without_operands(op, args, kind):
            nodes = [stand_in]
        else:
            nodes = self._call(op, self._operands(args), self._operands(kwargs), kind, is_effect)
        for tensor, node in zip(tensors_in(result), nodes, strict=True):
            if is_effect and self.storages.find(tensor):
                raise Untraceable(f"{op} returns an alias that its schema does not declare")
            self.storages.define(tensor, node)
            if node.target is operator.getitem and aten_graph.is_view(node):
                node.all_input_nodes[0].meta["view"] = True
        return result

    def _needs_node(self, op: Any, args: Any, kwargs: Any, result: Any, is_effect: bool) -> bool:
        if op is aten.as_strided.default:  # The next read of the result takes the view.
            has_offset = schemas.by_name(op, args, kwargs).get("storage_offset") is not None
            if has_offset and self.storages.of(result).source:
                raise Untraceable("as_strided is given an offset into the storage of an input")
            return False
        if op is aten._assert_scalar.default:
            return frozen(args[0]) is not True
        storage = isinstance(result, Tensor) and not is_effect and self.storages.find(result)
        return not (storage and geometry(result) in storage.views)

    def _without_operands(self, op: Any, args: Any, kind: Any) -> Node | None:
        """For random numbers, and for fills, whose operand a backward would otherwise keep."""
        if op in _FILL_ARGUMENTS or getattr(op, "overloadpacket", None) in _FILLS:
            fill = args[_FILL_ARGUMENTS[op]] if op in _FILL_ARGUMENTS else _FILLS[op.overloadpacket]
            settings = {"dtype": kind.dtype, "device": kind.device}
            return self.emit(aten.full.default, (kind.shape, fill), kind, settings)
        is_ours = op is aten.rand.default and not self.options.eager_random
        if is_ours and kind.dtype is torch.float32 and has_target(kind.device):
            self.draws += 1
            return self.emit(aten_graph.uniform, (self.draws - 1, kind.shape, *self.trip), kind)
        return None

    def _call(self, op: Any, args: Any, kwargs: Any, kind: Any, is_effect: bool) -> list[Node]:
        """A node for each tensor in the result."""
        if is_effect:
            return self.effects.call(op, args, kwargs, kind)
        return tensor_nodes(self.emit, self.emit(op, args, kind, kwargs))

    def _restride(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """The tensor becomes another view. The next read finds out which."""
        before = frozen(args[0].untyped_storage().nbytes())
        result = op(*args, **kwargs)
        if "resize" in op.__name__ and frozen(args[0].untyped_storage().nbytes()) != before:
            raise Untraceable(f"{op} changes the size of a tensor's storage")
        return result

    def _mutate(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        named, names = schemas.by_name(op, args, kwargs), schemas.written_arguments(op)
        written = tensors_in([named.get(name) for name in names])
        functional = schemas.functional_variant(op)
        is_fused = functional is not None and bool(
            functional in LOWERINGS or self._decomposition(functional)
        )
        if is_fused and torch.Tag.nondeterministic_seeded in op.tags:
            is_fused = named.get("generator") is None and all(
                element_type(TensorType.of(t)) for t in written
            )
        if functional and is_fused:
            outs = {argument.name for argument in schema_of(op).arguments if argument.is_out}
            inputs = {name: value for name, value in kwargs.items() if name not in outs}
            computed = tensors_in(self._dispatch(functional, schemas.completed(op, args), inputs))
            values = [self.storages.read(tensor) for tensor in computed]
            result = as_in_eager(op, args, op(*args, **kwargs))
        else:
            values, result = self._on_copies(op, named, written)
        fresh = [tensor for tensor in tensors_in(result) if not any(tensor is w for w in written)]
        for tensor, value in zip(fresh, values, strict=False):
            self.storages.define(tensor, value)
        for tensor, value in zip(written, values[len(values) - len(written) :], strict=True):
            self.storages.write(tensor, value)
        return result

    def _on_copies(
        self, op: OpOverload, named: dict[str, Any], written: list[Tensor]
    ) -> tuple[list[Node], Any]:
        """The nodes of the operator's own results and then of what it writes; and its result."""
        storages = [self.storages.of(tensor) for tensor in tensors_in(named)]
        if op.namespace != "aten" and any(storages.count(self.storages.of(t)) > 1 for t in written):
            raise Untraceable(f"{op} writes to memory that another of its arguments shares")
        operands, result = self._operands(named), op(**named)
        target = aten_graph.OnCopies(op, schemas.written_arguments(op))
        kind = _type_of((result, written))
        nodes = self._call(target, (), operands, kind, schemas.is_effect(op, (), named))
        returned = tensors_in(result)
        own = [n for t, n in zip(returned, nodes, strict=False) if not any(t is w for w in written)]
        return own + nodes[len(returned) :], result
