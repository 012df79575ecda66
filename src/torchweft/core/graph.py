"""The ATen graph: functional `torch.fx` nodes whose symbolic numbers are sympy expressions.

`node.meta` holds `type` (a `TensorType`, a number, or a sequence of them), `line` (the user's)
and, where they apply, these: `view`; `binds`, the symbols that only its result reveals;
`checkpoint`, the number of its region; `backward`, with a bit set for each differentiable output
from which autograd reaches it; `obstacle`, a remark on why a product computes all of its rows.

The functions below are the operators that Weft adds to ATen; their bodies are what they mean.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from torchweft.compat.attributes import is_zero_tensor
from torchweft.compat.nodes import new_node
from torchweft.compat.private import OpOverload
from torchweft.compat.pytree import tree_leaves, tree_map_only
from torchweft.core.symbolic import Values, evaluator

_SHORT_TYPES = {"bool": "b8", "bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


@dataclass(frozen=True)
class TensorType:
    """The strides are those that eager would give."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> TensorType:
        return cls(tuple(tensor.shape), tuple(tensor.stride()), tensor.dtype, tensor.device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def at(self, values: Values) -> TensorType:
        """With a value for each symbol."""
        shape, strides = evaluator((self.shape, self.strides))(values)
        return TensorType(shape, strides, self.dtype, self.device)

    def contiguous(self, *shape: Any) -> TensorType:
        """In row-major order, and with another shape if one is given."""
        shape = shape or self.shape
        strides = tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
        return TensorType(shape, strides, self.dtype, self.device)

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        for long, short in _SHORT_TYPES.items():
            name = name.replace(long, short)
        return f"{name}[{', '.join(map(str, self.shape))}]"


def new_token() -> None:
    """Starts a chain of effects."""


def ordered(token: None, op: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[None, Any]:
    """An effect. It needs the token of the one before, so it runs once and in its place."""
    return token, op(*args, **kwargs)


@dataclass(frozen=True)
class OnCopies:
    """`op`, run on copies of the arguments that it writes. Returns its result and the copies."""

    op: Callable[..., Any]
    written: tuple[str, ...]

    def __call__(self, /, **kwargs: Any) -> tuple[Any, list[Tensor]]:
        copies = {name: tree_map_only(Tensor, exact_copy, kwargs[name]) for name in self.written}
        result = self.op(**kwargs | copies)
        return result, [leaf for leaf in tree_leaves(copies) if isinstance(leaf, Tensor)]

    def __str__(self) -> str:
        return str(self.op)

    @property
    def __name__(self) -> str:
        return self.op.__name__


def exact_copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The tensor, or a copy, whose memory holds its plain values at these strides."""
    actual = tensor.stride()
    is_laid_out = actual == strides or all(
        n <= 1 or s == t for n, s, t in zip(tensor.shape, actual, strides, strict=True)
    )
    if is_laid_out and not (tensor.is_neg() or tensor.is_conj() or is_zero_tensor(tensor)):
        return tensor if actual == strides else tensor.as_strided(tensor.shape, strides)
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[distinct].copy_(tensor[distinct])
    return copy


def is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def strided_view(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """`as_strided`, with an offset that counts from the first element of `base`."""
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def strided_scatter(base: Tensor, value: Tensor, strides: Sequence[int], offset: int) -> Tensor:
    """`base`, with `value` in the place of its `strided_view`."""
    result = exact_copy(base)
    result.as_strided(value.shape, strides, offset).copy_(value)
    return result


def write_back(target: Tensor, value: Tensor) -> None:
    """Overwrites an input once everything else has run."""
    target.data.copy_(value)


def uniform(stream: int, shape: Sequence[int], trip: Any = 0, streams: int = 0) -> Tensor:
    """Numbers in [0, 1): a pure function of the call's seed, `stream` and the position.

    In a loop whose trips have `streams` each, a tensor counts the trips before this one.
    """
    raise NotImplementedError("only generated code has the seed")


def list_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The positions where a vector is true, and the place of each position in that list, or -1.

    The list is filled up with -1 to one of a few lengths, since each length needs its own tables.
    """
    found = mask.numpy().nonzero()[0]
    step = max(1 << len(found).bit_length() >> 4, 4)
    rows = np.full(min(max(-(-len(found) // step), 1) * step, len(mask)), -1)
    places = np.full(len(mask), -1)
    rows[: len(found)], places[found] = found, np.arange(len(found))
    return torch.from_numpy(rows), torch.from_numpy(places)


def take_rows(x: Tensor, count: int, rows: Tensor, shape: Sequence[int]) -> Tensor:
    """These rows of `x`, seen as `count` rows. One that is out of range is all zeros."""
    rows = rows.flatten()
    taken = x.reshape(count, -1)[rows.clamp(0, count - 1)]
    return taken.masked_fill(((rows < 0) | (rows >= count))[:, None], 0).view(shape)


def checked_index(index: Tensor, extent: int, ignored: int | None) -> Tensor:
    """Raises as `gather` would for this index or, with `ignored`, as a loss would for a label."""
    zeros = torch.zeros(()).expand(index.numel(), extent)
    if ignored is None:
        zeros.gather(1, index.reshape(-1, 1))
    else:
        torch.nn.functional.nll_loss(zeros, index.flatten(), ignore_index=ignored)
    return index.clone()


@dataclass(frozen=True)
class Attending:
    """`dropout(softmax(q @ k.mT * scale + bias)) @ v`, over the leading dimensions `heads`."""

    heads: tuple[Any, ...]
    scale: float
    is_safe: bool
    """Whether a row of scores that are all minus infinity gives zeros."""
    drop: float = 0.0
    stream: int = 0
    is_causal: bool = False
    bias_replaces: bool = False
    """Whether a bias other than zero takes the place of its score, as in `masked_fill`."""


def attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, how: Attending, needed: Any = None
) -> Any:
    """The result, and two statistics for each query. All are zero for one that is not `needed`."""
    raise NotImplementedError("only generated code has the seed")


def flash_attention(*operands: Any) -> Any:
    """PyTorch's for the CPU, but zero for the queries where the last operand is false."""
    *first, bias, scale, needed = operands
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    out, total = flash(*first, attn_mask=bias, scale=scale)
    return out.masked_fill_(~needed, 0), total.masked_fill_(~needed[..., 0], 0)


def attention_backward(grad: Tensor, out: Tensor, statistics: Tensor, *operands: Any) -> Any:
    """The gradients of q, k and v, given the results and then the operands of `attention`."""
    raise NotImplementedError("only generated code has the seed")


@dataclass(frozen=True, eq=False, repr=False)
class Body:
    """One trip of a `scan`.

    The graph takes the carries, one slice of each sequence, and the invariants. It returns the next
    carries, then `stacked` values to stack over the trips, and then values to sum over them.
    """

    graph: Graph
    stacked: int
    is_reversed: bool

    def __repr__(self) -> str:
        order = ", from the last trip" * self.is_reversed
        return f"# Stacks {self.stacked} of its results{order}.\n{show_graph(self.graph)}"


def scan(body: Body, trips: int, carries: Any, sequences: Any, invariants: Any) -> Any:
    """The last carries, the stacks and the sums. A reversed scan starts from the last slices."""
    raise NotImplementedError("only the caller has the values of the body's symbols")


def operator_of(node: Node) -> Any:
    return node.args[1] if node.target is ordered else node.target


def operator_name(node: Node) -> str:
    op = operator_of(node)
    if isinstance(op, OpOverload | OnCopies | str):
        return str(op)
    return str(op.__name__)


def is_view(node: Node) -> bool:
    """Whether the node's result is, or its results are, another way to see its first argument."""
    return node.meta.get("view", False)


def viewed(node: Node) -> Node:
    """The node whose memory this one's result lies in."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def tensor_types(node: Node) -> list[TensorType]:
    return [leaf for leaf in leaves_of(node.meta.get("type")) if isinstance(leaf, TensorType)]


def leaves_of(kind: Any) -> list[Any]:
    """The tensors and numbers in the type of a node."""
    if not isinstance(kind, tuple | list):
        return [kind]
    return [leaf for part in kind for leaf in leaves_of(part)]


def drawing_device(graph: Graph) -> str:
    """That of its first random numbers, whose generator gives the seed of them all."""
    draws = graph.find_nodes(op="call_function", target=uniform)
    return str(draws[0].meta["type"].device) if draws else "cpu"


def placeholders(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def outputs(graph: Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def add_node(graph: Graph, target: Any, *args: Any, like: Node, type: Any = None) -> Node:
    """A node that stands for (part of) `like`, with its type unless another is given."""
    node = graph.call_function(target, args)
    kept = {
        key: like.meta[key]
        for key in ("line", "backward", "in_autograd", "checkpoint")
        if key in like.meta
    }
    node.meta = kept | {"type": like.meta["type"] if type is None else type}
    return node


def copy_node(graph: Graph, node: Node, operand: Callable[[Node], Any]) -> Node:
    args, kwargs = map_arg((node.args, node.kwargs), operand)  # It may add nodes, which go first.
    return new_node(graph, node.op, node.target, node.name, args, kwargs, node.meta.copy())


def copy_graph(graph: Graph) -> Graph:
    copy, copies = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        copies[node] = copy_node(copy, node, copies.__getitem__)
    return copy


def needed_for(results: Iterable[Node], given: Container[Node] = ()) -> set[Node]:
    """The results and all that they are computed from, as far back as what is given."""
    found: set[Node] = set()
    pending = list(results)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if node in given else node.all_input_nodes
    return found


def subgraph(inputs: Sequence[Node], results: Sequence[Node | None]) -> Graph:
    """A new graph that computes some nodes of a graph from others."""
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, copy in copies.items():
        copy.meta = dict(node.meta) if node.op == "placeholder" else {"type": node.meta["type"]}
    for node in sorted(needed_for(filter(None, results), copies) - copies.keys()):
        assert node.op != "placeholder", f"{node} is needed but not given"
        copies[node] = copy_node(graph, node, copies.__getitem__)
    graph.output([result and copies[result] for result in results])
    return graph


def map_numbers(graph: Graph, function: Callable[[Any], Any]) -> None:
    """Replaces each symbolic number among the arguments and the types."""

    def mapped(value: Any) -> Any:
        if isinstance(value, TensorType):
            shape, strides = map_aggregate((value.shape, value.strides), mapped)
            return replace(value, shape=shape, strides=strides)
        if not isinstance(value, sympy.Basic):
            return value
        number = function(value)
        return int(number) if isinstance(number, sympy.Integer) else number

    for node in graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), mapped)
        node.meta["type"] = map_aggregate(node.meta.get("type"), mapped)


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


def _show_type(kind: Any) -> str:
    if isinstance(kind, tuple | list):
        return f"({', '.join(map(_show_type, kind))})"
    return str(kind)


def _show_nodes(graph: Graph) -> Iterator[str]:
    line = None
    for node in graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), lambda n: _Name(n.name))
        if node.op == "output":
            yield f"return {args[0]}"
        elif node.op == "call_function":
            if node.meta.get("line", line) != line:
                line = node.meta["line"]
                yield f"# {line}"
            name = operator_name(node)
            if node.target is ordered:
                name, args = "ordered", (args[0], _Name(name), *args[2:])
            elif node.target is scan:
                yield from repr(args[0]).splitlines()
                args = _Name("graph"), *args[1:]
            listed = ", ".join([*map(repr, args), *(f"{k}={v!r}" for k, v in kwargs.items())])
            yield f"{node.name}: {_show_type(node.meta['type'])} = {name}({listed})"


def show_graph(graph: Graph) -> str:
    inputs = ", ".join(f"{node.name}: {node.meta['type']}" for node in placeholders(graph))
    return "\n    ".join([f"def graph({inputs}):", *_show_nodes(graph)])
