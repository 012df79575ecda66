"""Makes one node of attention that is spelled as products and a softmax, and one of its backward.

A match accounts for every use of the probabilities and of the scores' gradient, so nothing of the
size of the scores is left. Anything else stays as it is, and fuses like any other code.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from torchweft.core import graph as aten_graph
from torchweft.core.devices import has_target
from torchweft.core.graph import Attending, TensorType, add_node, copy_graph
from torchweft.graph.simplify import without_dead_nodes
from torchweft.ir.index import dense_strides
from torchweft.ir.machine import Machines
from torchweft.ir.microkernels import Attention

aten = torch.ops.aten
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_REGROUPINGS = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.clone.default,
    aten.expand.default,
)
_DROPOUT, _PRODUCT = aten.native_dropout_backward.default, aten.bmm.default
_FILL = aten.masked_fill.Scalar


class _NotAttention(Exception):
    pass


def _expect(holds: object) -> None:
    if not holds:
        raise _NotAttention


@dataclass(frozen=True)
class _Matrices:
    """A node's stack of matrices, however its leading dimensions are grouped."""

    node: Node
    is_transposed: bool = False

    @property
    def flipped(self) -> _Matrices:
        return _Matrices(self.node, not self.is_transposed)


def _shape(node: Node) -> tuple[Any, ...]:
    return node.meta["type"].shape


def _transposes(node: Node) -> bool | None:
    """None unless the node holds just the matrices of its operand."""
    if node.target is aten.transpose.int and len(_shape(node)) > 1:
        rank = len(_shape(node))
        return True if {dim % rank for dim in node.args[1:]} == {rank - 1, rank - 2} else None  # type: ignore[operator]
    if node.target not in _REGROUPINGS:
        return None
    before, after = _shape(node.all_input_nodes[0]), _shape(node)
    return False if before[-2:] == after[-2:] and math.prod(before) == math.prod(after) else None


def _source(node: Any) -> _Matrices:
    _expect(isinstance(node, Node))
    is_transposed = False
    while (flips := _transposes(node)) is not None:
        node, is_transposed = node.args[0], is_transposed != flips
    return _Matrices(node, is_transposed)


def _users(node: Node) -> list[Node]:
    found = (
        x for user in node.users for x in ([user] if _transposes(user) is None else _users(user))
    )
    return list(dict.fromkeys(found))


def _made_by(node: Any, *targets: Any) -> Node | None:
    source = _source(node)
    return source.node if source.node.target in targets and not source.is_transposed else None


def _unscaled(node: Any) -> tuple[Any, float]:
    """The node without the constants that multiply or divide it, and their product."""
    scale = 1.0
    while step := _made_by(
        node, aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar
    ):
        factor: Any = step.args[1]
        if not isinstance(factor, int | float) or not math.isfinite(factor) or factor == 0:
            break
        is_division = step.target in (aten.div.Tensor, aten.div.Scalar)
        node, scale = step.args[0], scale / factor if is_division else scale * factor
    return node, scale


def _product_with(users: list[Node], place: int, matrices: _Matrices) -> Any:
    """Takes from `users` the product that has these matrices as its operand at `place`."""
    for user in users:
        if user.target is _PRODUCT and _source(user.args[place]) == matrices:
            users.remove(user)
            return user
    return None


def _dropout_of(node: Node) -> tuple[float, int]:
    """The probability and the stream of a mask that was drawn for this very shape."""
    keep: Any = node.args[1]
    _expect(keep.target is aten.ge.Scalar and keep.args[0].target is aten_graph.uniform)
    drop = keep.args[1]
    _expect(isinstance(drop, float) and 0 < drop < 1 and node.args[2] == 1 / (1 - drop))
    _expect(_shape(keep) == _shape(node) and _shape(node.all_input_nodes[0]) == _shape(node))
    return drop, keep.args[0].args[0]


class _Match:
    def __init__(self, softmax: Node, machines: Machines) -> None:
        kind, scores, self.bias = softmax.meta["type"], softmax.args[0], None
        _expect(has_target(kind.device) and Attention in machines(str(kind.device)).microkernels)
        _expect(kind.dtype is torch.float32 and len(kind.shape) > 2)
        _expect(softmax.args[1] in (-1, len(kind.shape) - 1) and 0 not in kind.shape)
        self.filled: Any = _made_by(scores, _FILL)
        if self.filled:
            scores, _, fill = self.filled.args
            _expect(_shape(self.filled) == _shape(scores) == kind.shape)  # type: ignore[arg-type]
            _expect(isinstance(fill, int | float) and fill <= -1)
        elif biased := _made_by(scores, aten.add.Tensor):
            scores, self.bias = biased.args
            _expect(
                isinstance(self.bias, Node) and not biased.kwargs and _shape(biased) == kind.shape
            )
            _expect(_shape(scores) == kind.shape and self.bias.meta["type"].dtype is kind.dtype)  # type: ignore[arg-type, union-attr]
        scores, scale = _unscaled(scores)
        product: Any = _made_by(scores, _PRODUCT)
        self.scores: Any = product
        _expect(self.scores and self.scores.meta["type"].dtype is kind.dtype)
        is_safe = softmax.target is aten._safe_softmax.default
        self.how = Attending(kind.shape[:-2], scale, is_safe, bias_replaces=bool(self.filled))

        users = _users(softmax)
        backwards = [user for user in users if user.target is aten._softmax_backward_data.default]
        users = [user for user in users if user not in backwards]
        weights: Node = softmax
        self.dropout: Node | None = None
        if (
            len(users) == 1
            and users[0].target is _DROPOUT
            and _made_by(users[0].args[0], softmax.target) is softmax
        ):
            weights = users[0]
            self.dropout = weights
            drop, stream = _dropout_of(weights)
            self.how, users = replace(self.how, drop=drop, stream=stream), _users(weights)
        self.out: Any = _product_with(users, 0, _Matrices(weights))
        self.grad_v = _product_with(users, 0, _Matrices(weights, True))
        _expect(self.out and not users and len(backwards) <= 1 and (backwards or not self.grad_v))
        _expect(all(0 not in _shape(x) for x in (*self.scores.args, self.out)))
        _expect(_phase(self.out) == _phase(softmax))
        self.grad_out: Any = None
        self.grad_q: Node | None = None
        self.grad_k: Node | None = None
        if backwards:
            self._match_backward(backwards[0], softmax)

    def _match_backward(self, backward: Node, softmax: Node) -> None:
        grad: Any = backward.args[0]
        _expect(
            _source(backward.args[1]) == _Matrices(softmax)
            and backward.args[2] in (-1, len(_shape(backward)) - 1)
        )
        if self.dropout:
            undone: Any = _made_by(grad, _DROPOUT)
            _expect(
                undone
                and undone.args[2] == self.dropout.args[2]
                and _shape(undone) == _shape(softmax)
            )
            _expect(_source(undone.args[1]) == _source(self.dropout.args[1]))
            grad = undone.args[0]
        product: Any = _made_by(grad, _PRODUCT)
        _expect(product and _source(product.args[1]) == _source(self.out.args[1]).flipped)
        self.grad_out = product.args[0]
        _expect(not self.grad_v or _source(self.grad_v.args[1]) == _source(self.grad_out))

        if self.filled:
            masked, *others = _users(backward)
            _expect(not others and masked.target is _FILL and _shape(masked) == _shape(softmax))
            _expect(masked.args[1:] == (self.filled.args[1], 0))
            _expect(_source(masked.args[0]) == _Matrices(backward))
            backward = masked
        last, users = backward, _users(backward)
        while len(users) == 1 and _source(_unscaled(users[0])[0]) == _Matrices(backward):
            last, users = users[0], _users(users[0])
        _expect(math.isclose(_unscaled(last)[1], self.how.scale, rel_tol=1e-12))
        self.grad_q = _product_with(users, 0, _Matrices(last))
        self.grad_k = _product_with(users, 1, _Matrices(last))
        q, keys = map(_source, self.scores.args)
        _expect(not users and (self.grad_q or self.grad_k))
        _expect(not self.grad_q or _source(self.grad_q.args[1]) == keys.flipped)
        _expect(not self.grad_k or _source(self.grad_k.args[0]) == q.flipped)

    def rewrite(self, graph: Graph, places: dict[Node, int]) -> None:
        (q, keys), v = self.scores.args, self.out.args[1]
        with graph.inserting_before(self.out):
            if self.filled:
                _, mask, fill = self.filled.args
                kind = _dense(self.filled, _shape(mask))
                zeros = add_node(
                    graph, aten.full.default, kind.shape, 0.0, like=self.out, type=kind
                )
                self.bias = add_node(graph, _FILL, zeros, mask, fill, like=self.out, type=kind)
            operands = q, _transposed(graph, keys, self.out), v, self.bias, self.how
            kinds = self.out.meta["type"], _dense(q, (*_shape(q)[:-1], 2))
            results = _call(graph, aten_graph.attention, operands, kinds, self.out)
        self.out.replace_all_uses_with(results[0])
        if gradients := [node for node in (self.grad_q, self.grad_k, self.grad_v) if node]:
            first = min(gradients, key=places.__getitem__)
            with graph.inserting_before(first):
                kinds = tuple(_dense(x, _shape(x)) for x in operands[:3])  # type: ignore[assignment]
                made = _call(
                    graph,
                    aten_graph.attention_backward,
                    (self.grad_out, *results, *operands),
                    kinds,
                    first,
                )
                made[1] = _transposed(graph, made[1], first)
                for old, new in zip((self.grad_q, self.grad_k, self.grad_v), made, strict=True):
                    if old:
                        old.replace_all_uses_with(
                            add_node(graph, aten.clone.default, new, like=old)
                        )


def _phase(node: Node) -> Any:
    return node.meta.get("backward"), node.meta.get("in_autograd")


def _dense(like: Node, shape: tuple[Any, ...]) -> TensorType:
    return replace(like.meta["type"], shape=shape, strides=dense_strides(shape))


def _transposed(graph: Graph, node: Node, like: Node) -> Node:
    kind = node.meta["type"]
    shape, strides = ((sizes[0], sizes[2], sizes[1]) for sizes in (kind.shape, kind.strides))
    flipped = add_node(
        graph,
        aten.transpose.int,
        node,
        1,
        2,
        like=like,
        type=replace(kind, shape=shape, strides=strides),
    )
    flipped.meta["view"] = True
    return flipped


def _call(graph: Graph, target: Any, args: tuple[Any, ...], kinds: Any, like: Node) -> list[Node]:
    call = add_node(graph, target, *args, like=like, type=kinds)
    return [
        add_node(graph, operator.getitem, call, n, like=like, type=kind)
        for n, kind in enumerate(kinds)
    ]


def fuse_attention(graph: Graph, machines: Machines) -> Graph:
    if not any(graph.find_nodes(op="call_function", target=target) for target in _SOFTMAXES):
        return graph
    graph = copy_graph(graph)
    places = {node: place for place, node in enumerate(graph.nodes)}
    for softmax in [node for node in graph.nodes if node.target in _SOFTMAXES]:
        try:
            match = _Match(softmax, machines)
        except _NotAttention:
            continue
        match.rewrite(graph, places)
    return without_dead_nodes(graph)
