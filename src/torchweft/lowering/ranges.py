"""Finds the indices that need no check, because a sort or a search made them.

No update may run before the last check, so one in a backward keeps every layer's gradients alive.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from torchweft.core import graph
from torchweft.ir import index as ix
from torchweft.ir.index import Size
from torchweft.lowering.builder import overloads, schema_arguments
from torchweft.lowering.sizes import Sizes

aten = torch.ops.aten

_DIM_OF_PLACES = {
    aten.sort.default: 1,
    aten.sort.stable: 2,
    aten.topk.default: 2,
    aten.max.dim: 1,
    aten.min.dim: 1,
}
"""For operators whose second result has places along a dimension: the argument that names it."""
_ONLY_MOVE = frozenset(
    [
        *(aten.view.default, aten._unsafe_view.default, aten.slice.Tensor, aten.select.int),
        *(aten.t.default, aten.transpose.int, aten.permute.default, aten.expand.default),
        *overloads([aten.squeeze, aten.unsqueeze, aten.clone]),
        graph.take_rows,
    ]
)
_BY_LIST = frozenset([aten.index.Tensor, aten.index_put.default])
_ALONG_DIM = frozenset(
    [
        *(aten.index_select.default, aten.index_add.default, aten.index_copy.default),
        *(aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default),
    ]
)


def has_valid_indices(node: Node, sizes: Sizes) -> bool:
    """Whether a gather or a scatter is in bounds whatever the data."""
    if node.target not in _BY_LIST and node.target not in _ALONG_DIM:
        return False
    x, second, *rest = _arguments(node)
    given = enumerate(second) if node.target in _BY_LIST else [(second, rest[0])]
    return all(
        index is None or _is_below(index, _extent(x, dim, sizes), sizes) for dim, index in given
    )


def _arguments(node: Node) -> list[Any]:
    return schema_arguments(node.target, node.args, node.kwargs)


def _extent(x: Node, dim: int, sizes: Sizes) -> Size:
    shape = x.meta["type"].shape
    return sizes.size(shape[dim]) if shape else 1


def _is_below(index: Any, limit: Size, sizes: Sizes) -> bool:
    """Whether every element is in [0, limit), for a limit that is not zero."""
    while index.target in _ONLY_MOVE:
        index = index.args[0]
    if (divisor := _divisor(index)) is not None:
        return _is_below(index.args[0], limit * divisor, sizes)
    if index.target is not operator.getitem or index.args[1] != 1:
        return False
    search = index.args[0]
    if search.target not in _DIM_OF_PLACES:
        return False
    arguments = _arguments(search)
    extent = _extent(arguments[0], arguments[_DIM_OF_PLACES[search.target]], sizes)
    return ix.is_nonnegative(limit - extent)


def _divisor(node: Node) -> int | None:
    """The positive constant by which it divides and rounds down, if it does."""
    is_division = node.target is aten.floor_divide.default or (
        node.target is aten.div.Tensor_mode and node.kwargs.get("rounding_mode")
    )
    divisor = node.args[1] if is_division else None
    return divisor if type(divisor) is int and divisor > 0 else None
