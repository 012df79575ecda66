"""Finds the Fourier transforms of which only a few modes are read, or only a few are not zero.

A spectral layer keeps the low modes. Products with those few waves cost less than a fast transform
of everything, need no spectrum of the whole size, and fuse with their neighbours.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from torchweft.core import graph as aten_graph
from torchweft.core.graph import TensorType, add_node, copy_graph
from torchweft.graph.fourier import TRANSFORMS, Products, Runs, Transform, count
from torchweft.graph.simplify import without_dead_nodes
from torchweft.ir.index import may_overlap
from torchweft.lowering.builder import schema_arguments

aten = torch.ops.aten

Box = tuple[range, ...]
"""A range of positions along each dimension."""

# How far to look from a transform, which also bounds the work on a graph that branches.
_DEEPEST = 8


class _Piece(NamedTuple):
    value: Node
    box: Box


def prune_transforms(graph: Graph) -> Graph:
    found = (node for op in TRANSFORMS for node in graph.find_nodes(op="call_function", target=op))
    if not any(map(Transform.of, found)):
        return graph
    graph = copy_graph(graph)
    exposed = {aten_graph.viewed(node) for node in graph.output_node().all_input_nodes}
    for node in [node for node in graph.nodes if node.target in TRANSFORMS]:
        if (transform := Transform.of(node)) and not _from_few_modes(node, transform):
            _to_few_modes(node, transform, exposed)
    return without_dead_nodes(graph)


# ---- Boxes ----


def _type(node: Node) -> TensorType:
    return node.meta["type"]


def _arguments(node: Node) -> list[Any]:
    return schema_arguments(node.target, node.args, node.kwargs)


def _is_known(node: Node) -> bool:
    kind = node.meta.get("type")
    return isinstance(kind, TensorType) and all(
        isinstance(n, int) for n in (*kind.shape, *kind.strides)
    )


def _box(starts: Iterable[int], shape: Iterable[int]) -> Box:
    return tuple(range(start, start + n) for start, n in zip(starts, shape, strict=True))


def _whole(node: Node) -> Box:
    return tuple(map(range, _type(node).shape))


def _moved(box: Box, by: Box, sign: int = 1) -> Box:
    return _box((a.start + sign * b.start for a, b in zip(box, by, strict=True)), map(len, box))


def _common(first: Box, second: Box) -> Box:
    pairs = zip(first, second, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def _sliced(large: Node, dim: int, start: Any, end: Any, step: Any) -> Box | None:
    if step != 1 or not all(n is None or isinstance(n, int) for n in (start, end)):
        return None
    box = list(_whole(large))
    box[dim] = box[dim][start:end]
    return tuple(box)


def _padded(small: Node, pads: Sequence[Any], sign: int) -> Box | None:
    if not all(isinstance(n, int) and sign * n >= 0 for n in pads):
        return None
    shape, starts = _type(small).shape, [sign * n for n in pads[::2][::-1]]
    return _box([0] * (len(shape) - len(starts)) + starts, shape)


def _strided(large: Node, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> Box | None:
    kind = _type(large)
    if tuple(strides) != kind.strides or not isinstance(offset, int):
        return None
    if not all(kind.strides) or may_overlap(kind.shape, kind.strides):
        return None
    starts = [0] * len(shape)
    for dim in sorted(range(len(shape)), key=lambda dim: -strides[dim]):
        if kind.shape[dim] > 1:
            starts[dim], offset = divmod(offset, strides[dim])
    box = _box(starts, shape)
    return box if not offset and _common(box, _whole(large)) == box else None


def _cropped(node: Node) -> Box | None:
    """The part of its first operand that the node is, if it is one."""
    if not all(map(_is_known, (node, *node.all_input_nodes))):
        return None
    match node.target, _arguments(node):
        case aten.slice.Tensor, [large, dim, start, end, step]:
            box = _sliced(large, dim, start, end, step)
        case aten.constant_pad_nd.default, [_, pads, _]:
            box = _padded(node, pads, -1)
        case aten_graph.strided_view, [large, _, strides, offset]:
            box = _strided(large, _type(node).shape, strides, offset)
        case aten.clone.default | aten.alias.default, _:
            box = _whole(node)
        case _:
            return None
    return box if box and all(box) else None


def _written(node: Node) -> Box | None:
    """The part of its first operand that the node replaces with its second, if it does."""
    if node.target is not aten_graph.strided_scatter:
        return None
    base, value, strides, offset = _arguments(node)
    if not all(map(_is_known, (node, base, value))) or _type(value).dtype != _type(base).dtype:
        return None
    box = _strided(base, _type(value).shape, strides, offset)
    return box if box and all(box) else None


def _emit(op: Any, *args: Any, like: Node, box: Box) -> Node:
    return add_node(like.graph, op, *args, like=like, type=_type(like).contiguous(*map(len, box)))


def _within(x: Node, box: Box, frame: Box) -> Node:
    """`x`, which covers `box`, cut or filled with zeros to cover `frame`."""
    sides = ((a.start - b.start, b.stop - a.stop) for a, b in zip(box, frame, strict=True))
    pads = [n for pair in reversed(list(sides)) for n in pair]
    if not any(pads) and _type(x) == _type(x).contiguous():
        return x
    return _emit(aten.constant_pad_nd.default, x, pads, like=x, box=frame)


def _replace(node: Node, value: Node) -> None:
    """The copy has the strides that the node's readers expect."""
    node.replace_all_uses_with(add_node(node.graph, aten.clone.default, value, like=node))


# ---- A few modes amid zeros ----


def _pieces(node: Node, depth: int = 0) -> list[_Piece]:
    """Tensors that, each amid zeros, add up to this one."""
    itself = [_Piece(node, _whole(node))]
    operands = node.all_input_nodes
    is_plain = all(_is_known(x) and _type(x).dtype == _type(node).dtype for x in operands)
    if depth == _DEEPEST or not is_plain:
        return itself

    def placed(inner: Node, box: Box | None) -> list[_Piece]:
        if not box or not all(box):
            return itself
        return [_Piece(value, _moved(at, box)) for value, at in _pieces(inner, depth + 1)]

    match node.target, _arguments(node):
        case (aten.zeros.default | aten.new_zeros.default, _) | (aten.full.default, [_, 0, *_]):
            return []
        case aten.clone.default | aten.alias.default, [inner, *_]:
            return placed(inner, _whole(node))
        case aten.constant_pad_nd.default, [inner, pads, 0]:
            return placed(inner, _padded(inner, pads, 1))
        case aten.slice_backward.default, [inner, _, dim, start, end, step]:
            box = _sliced(node, dim, start, end, step)
            return placed(inner, box if box and _type(inner).shape == (*map(len, box),) else None)
        case aten.add.Tensor, [Node() as a, Node() as b, 1] if _whole(a) == _whole(b):
            return _pieces(a, depth + 1) + _pieces(b, depth + 1)
        case aten_graph.strided_scatter, [base, value, *_] if box := _written(node):
            before = _pieces(base, depth + 1)
            if not any(all(_common(box, piece.box)) for piece in before):
                return before + placed(value, box)
    return itself


def _union(ranges: Iterable[range]) -> Runs:
    runs: list[range] = []
    for each in sorted(ranges, key=operator.attrgetter("start")):
        if runs and each.start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, each.stop))
        else:
            runs.append(each)
    return tuple(runs)


def _packed(box: Box, modes: Sequence[Runs]) -> Box:
    """Where the box lies once all but those modes are left out."""
    starts = (
        sum(len(range(run.start, min(run.stop, side.start))) for run in runs)
        for side, runs in zip(box, modes, strict=True)
    )
    return _box(starts, map(len, box))


def _from_few_modes(node: Node, transform: Transform) -> bool:
    spectrum = node.all_input_nodes[0]
    if transform.from_real or not _is_known(spectrum) or not (pieces := _pieces(spectrum)):
        return False
    modes = [
        _union(piece.box[dim] for piece in pieces) if dim in transform.dims else (side,)
        for dim, side in enumerate(_whole(spectrum))
    ]
    frame = tuple(range(count(runs)) for runs in modes)
    if frame == _whole(spectrum) or transform.cost(modes) > transform.fast_cost:
        return False
    with node.graph.inserting_before(node):
        total, *rest = (_within(value, _packed(box, modes), frame) for value, box in pieces)
        for term in rest:
            total = _emit(aten.add.Tensor, total, term, like=total, box=frame)
        _replace(node, Products(node, transform).synthesise(total, modes))
    return True


# ---- A few modes that are read ----


def _is_scaled(node: Node) -> bool:
    is_product = node.target in (aten.mul.Scalar, aten.mul.Tensor)
    return is_product and isinstance(node.args[1], int | float) and _is_known(node)


def _readers(transform: Node, exposed: set[Node]) -> list[Node] | None:
    """The nodes through which all else reads the transform, if each is a part of it."""
    followers, readers, pending = {transform}, [], [transform]
    while pending:
        node = pending.pop()
        if node in exposed or len(followers) > 8 * _DEEPEST:
            return None
        users = [x for x in node.users if _cropped(x) or _written(x) or _is_scaled(x)]
        if len(users) < len(node.users):
            readers.append(node)
        else:
            pending += (user for user in users if user not in followers)
            followers.update(users)
    return sorted(readers)


def _boxes_read(node: Node, box: Box, transform: Node, depth: int = 0) -> list[Box] | None:
    """Those of the transform that `_part` would ask for. None if that is too far to look."""
    if node is transform or node < transform:
        return [box] * (node is transform)
    if depth == _DEEPEST:
        return None
    found = [_boxes_read(*source, transform, depth + 1) for source in _sources(node, box)]
    return None if None in found else [each for boxes in found for each in boxes or ()]


def _sources(node: Node, box: Box) -> list[tuple[Node, Box]]:
    """What that part of the node is made from, unless it has to be computed whole."""
    operands: Any = node.args
    if crop := _cropped(node):
        return [(operands[0], _moved(box, crop))]
    if written := _written(node):
        common = _common(box, written)
        return [(operands[0], box), (operands[1], _moved(common, written, -1))][: 1 + all(common)]
    return [(operands[0], box)] if _is_scaled(node) else []


def _part(node: Node, box: Box, modes: dict[Box, Node], transform: Node) -> Node:
    """That part of the node, in row-major order, given the parts of the transform."""
    if node is transform:
        return modes[box]
    if not _boxes_read(node, box, transform):
        return _within(node, _whole(node), box)
    first, *rest = (_part(*source, modes, transform) for source in _sources(node, box))
    if _is_scaled(node):
        return _emit(node.target, first, node.args[1], like=node, box=box)
    if not (rest and (written := _written(node))):
        return first
    starts = (side.start for side in _moved(_common(box, written), box, -1))
    place = _type(first).strides, sum(map(operator.mul, starts, _type(first).strides))
    return _emit(aten_graph.strided_scatter, first, *rest, *place, like=node, box=box)


def _to_few_modes(node: Node, transform: Transform, exposed: set[Node]) -> None:
    if transform.to_real or not _is_known(node) or not (readers := _readers(node, exposed)):
        return
    found = [_boxes_read(reader, _whole(reader), node) for reader in readers]
    boxes = list(dict.fromkeys(box for each in found for box in each or ()))
    if None in found or not boxes:
        return
    modes = [
        _union(box[dim] for box in boxes) if dim in transform.dims else (side,)
        for dim, side in enumerate(_whole(node))
    ]
    frame = tuple(range(count(runs)) for runs in modes)
    if frame == _whole(node) or transform.cost(modes) > transform.fast_cost:
        return
    with node.graph.inserting_before(node):
        kept = Products(node, transform).analyse(node.all_input_nodes[0], modes)
        parts = {box: _within(kept, frame, _packed(box, modes)) for box in boxes}
    # From the last, since one reader may be made from another. One that holds no mode stays.
    for reader in reversed([*itertools.compress(readers, found)]):
        with node.graph.inserting_before(reader):
            _replace(reader, _part(reader, _whole(reader), parts, node))
