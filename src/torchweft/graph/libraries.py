"""Gives libraries their operands in the sizes and layouts that matrix units need.

Each copy that is added here is lazy, so it mostly joins the kernel that makes its operand.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from torchweft.core.graph import TensorType, add_node, copy_graph
from torchweft.graph.simplify import simplify
from torchweft.ir.index import dense_strides
from torchweft.ir.machine import Machine, Machines
from torchweft.lowering.values import element_type

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default)
_CONVOLUTIONS = {aten.convolution.default: (2, 8), aten.convolution_backward.default: (3, 9)}
"""How many of the first arguments are images or filters, and the place of `groups`."""
_ALIGNED_ELEMENTS = 8
"""Of 16 bits. cuBLAS takes its slow kernels unless rows are multiples of 16 bytes."""
_SHORTEST_PADDED = 256
"""With any shorter side, a product is not much more work than copying its operands."""


def fit_libraries(graph: Graph, machines: Machines) -> Graph:
    def nodes(graph: Graph) -> list[Node]:
        targets = (*_PRODUCTS, *_CONVOLUTIONS)
        found = (n for op in targets for n in graph.find_nodes(op="call_function", target=op))
        return [n for n in found if _is_for_units(n, machines(str(_type(n.args[0]).device)))]

    if not nodes(graph):
        return graph
    for node in nodes(graph := copy_graph(graph)):
        with graph.inserting_before(node):
            (_pad_product if node.target in _PRODUCTS else _make_channels_last)(node)
    return simplify(graph)


def _is_for_units(node: Node, machine: Machine) -> bool:
    """A CPU's convolution may yet stay with Weft, whose own layout is channels last too."""
    if machine.has_tensor_cores or node.target in _PRODUCTS:
        return machine.has_tensor_cores
    dtype = element_type(_type(node.args[0]))
    return dtype is not None and machine.leaves_product_to_library(dtype, sys.maxsize)


def _type(node: Any) -> TensorType:
    return node.meta["type"]


def _dense(like: Node, target: Any, *args: Any, shape: Sequence[Any]) -> Node:
    kind = replace(_type(args[0]), shape=tuple(shape), strides=dense_strides(shape))
    return add_node(like.graph, target, *args, like=like, type=kind)


def _pad_product(node: Node) -> None:
    """Zeros lengthen each side that is the length of some matrix's rows in memory."""
    args: Any = node.args
    *bias, left, right = args
    (m, k), n = _type(left).shape, _type(right).shape[1]
    is_short = any(isinstance(size, int) and size < _SHORTEST_PADDED for size in (m, k, n))
    if is_short or _type(node).dtype.itemsize != 2:
        return
    in_rows = {"m" if _is_column_major(left) else "k", "k" if _is_column_major(right) else "n", "n"}
    more_m, more_k, more_n = (
        -size % _ALIGNED_ELEMENTS if side in in_rows and isinstance(size, int) else 0
        for side, size in zip("mkn", (m, k, n), strict=True)
    )
    if not (more_m or more_k or more_n):
        return
    operands = [
        *(_padded(node, x, [more_m, more_n][2 - len(_type(x).shape) :]) for x in bias),
        _padded(node, left, [more_m, more_k]),
        _padded(node, right, [more_k, more_n]),
    ]
    result = _dense(node, node.target, *operands, shape=(m + more_m, n + more_n))
    result.kwargs = node.kwargs
    # A negative pad cuts off.
    cut = add_node(
        node.graph, aten.constant_pad_nd.default, result, [0, -more_n, 0, -more_m], like=node
    )
    node.replace_all_uses_with(cut)


def _is_column_major(matrix: Node) -> bool:
    return _type(matrix).strides[0] == 1 and _type(matrix).strides[1] != 1


def _padded(like: Node, x: Node, more: Sequence[int]) -> Node:
    """In the order in which it lies, so that a matrix and its transpose share one copy."""
    shape = _type(x).shape
    more = [0 if size == 1 else extra for size, extra in zip(shape, more, strict=True)]
    if not any(more):
        return x
    while x.target is aten.t.default and x.all_input_nodes[0].target is aten.t.default:
        x = x.all_input_nodes[0].all_input_nodes[0]
    if len(shape) == 2 and _is_column_major(x):
        rows = x.all_input_nodes[0] if x.target is aten.t.default else _transposed(like, x)
        return _transposed(like, _padded(like, rows, more[::-1]))
    pads = [side for extra in reversed(more) for side in (0, extra)]
    # A backward takes the forward's copy, which `simplify` would not let it.
    made = (y for y in x.users if y.meta.get("padding") == pads and y < like)
    if (padded := next(made, None)) is None:
        shape = tuple(map(operator.add, shape, more))
        padded = _dense(like, aten.constant_pad_nd.default, x, pads, shape=shape)
        padded.meta["padding"] = pads
    return padded


def _transposed(like: Node, x: Node) -> Node:
    kind = replace(_type(x), shape=_type(x).shape[::-1], strides=_type(x).strides[::-1])
    node = add_node(like.graph, aten.t.default, x, like=like, type=kind)
    node.meta["view"] = True
    return node


def _make_channels_last(node: Node) -> None:
    """cuDNN and oneDNN would otherwise transpose each operand and each result by itself."""
    count, groups = _CONVOLUTIONS[node.target]  # type: ignore[index]
    images: Any = node.args[:count]
    kind = _type(images[0])
    if len(kind.shape) != 4 or node.args[groups] != 1 or kind.dtype is torch.float64:
        return
    graph, copies = node.graph, []
    for x in images:
        copies.append(
            add_node(graph, aten.clone.default, x, like=node, type=_channels_last(_type(x)))
        )
        copies[-1].kwargs = {"memory_format": torch.channels_last}
    is_forward = node.target is aten.convolution.default
    kinds = node.meta["type"]
    kinds = _channels_last(kinds) if is_forward else tuple(map(_channels_last, kinds))
    new = add_node(graph, node.target, *copies, *node.args[count:], like=node, type=kinds)
    for old in [node] if is_forward else [*node.users]:
        position: Any = None if is_forward else old.args[1]
        result = (
            new
            if is_forward
            else add_node(graph, operator.getitem, new, position, like=old, type=kinds[position])
        )
        old.replace_all_uses_with(add_node(graph, aten.clone.default, result, like=old))


def _channels_last(kind: Any) -> Any:
    if not isinstance(kind, TensorType) or len(kind.shape) != 4:
        return kind
    _, channels, height, width = kind.shape
    return replace(kind, strides=(height * width * channels, 1, width * channels, channels))
