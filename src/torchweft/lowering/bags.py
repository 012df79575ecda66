"""Decompositions of `embedding_bag` that sum or average: a gather of rows, added up by bag.

A backward works the bags out again from the offsets, so the forward's other results stay empty.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchweft.lowering.builder import Rules, checked

aten = torch.ops.aten
RULES = Rules()
_SUM, _MEAN = 0, 1


def _is_plain(x: Tensor, scales_by_frequency: bool, mode: int, is_sparse: bool) -> bool:
    """A forward and its backward must agree on this."""
    is_wide = x.dtype in (torch.float32, torch.float64)
    return is_wide and mode in (_SUM, _MEAN) and not (scales_by_frequency or is_sparse)


def _bag_of_each(ids: Tensor, offsets: Tensor) -> Tensor:
    marks = ids.new_zeros(ids.shape[0] + 1, dtype=torch.int64)
    starts = offsets.long().clamp(0, ids.shape[0])
    return marks.index_add(0, starts, torch.ones_like(starts)).cumsum(0)[:-1].clamp_min(1) - 1


def _counted(rows: Tensor, ids: Tensor, weights: Tensor | None, padding: int) -> Tensor:
    rows = rows if weights is None else rows * weights[:, None]
    return rows if padding < 0 else rows.where((ids != padding)[:, None], 0)


def _averaged(totals: Tensor, ids: Tensor, bags: Tensor, mode: int, padding: int) -> Tensor:
    if mode == _SUM:
        return totals
    sizes = totals.new_zeros(totals.shape[0]).index_add(0, bags, (ids != padding).to(totals.dtype))
    return totals / sizes.clamp_min(1)[:, None]


@RULES(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _forward(table: Tensor, ids: Tensor, offsets: Tensor, *given: Any) -> Any:
    defaults: tuple[Any, ...] = False, _SUM, False, None, False, -1
    scales, mode, is_sparse, weights, has_end, padding = given + defaults[len(given) :]
    if not _is_plain(table, scales, mode, is_sparse):
        return NotImplemented
    count = offsets.shape[0] - has_end
    end = offsets.new_full([1], ids.shape[0])
    edges = torch.cat([offsets, end])
    is_rising = torch.cat([offsets[:1] == 0, edges.diff() >= 0, edges[count:] == end])
    ids = checked(ids, is_rising, "embedding_bag: offsets must rise from 0 to the input's length")
    is_row = (ids >= 0) & (ids < table.shape[0])
    ids = checked(ids.where(is_row, 0), is_row, "embedding_bag: an index is out of range")
    totals, bags = table.new_zeros(count, table.shape[1]), _bag_of_each(ids, offsets[:count])
    totals = totals.index_add(0, bags, _counted(table.index_select(0, ids), ids, weights, padding))
    return _averaged(totals, ids, bags, mode, padding), None, None, None


@RULES(aten._embedding_bag_backward.default)
def _backward(grad: Tensor, ids: Tensor, offsets: Tensor, *given: Any) -> Any:
    rows, scales, mode, is_sparse, weights = given[3:8]
    padding = (*given, -1)[8]
    if not _is_plain(grad, scales, mode, is_sparse):
        return NotImplemented
    bags = _bag_of_each(ids, offsets[: grad.shape[0]])
    each = _averaged(grad, ids, bags, mode, padding).index_select(0, bags)
    return aten.embedding_dense_backward(
        _counted(each, ids, weights, -1), ids, rows, padding, False
    )


@RULES(aten._embedding_bag_per_sample_weights_backward.default)
def _weights_backward(
    grad: Tensor, table: Tensor, ids: Tensor, offsets: Tensor, *given: Any
) -> Any:
    each = grad.index_select(0, _bag_of_each(ids, offsets[: grad.shape[0]]))
    return _counted(each * table.index_select(0, ids), ids, None, (*given, -1)[2]).sum(1)
