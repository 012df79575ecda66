"""Cuts a joint graph into a forward and a backward."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from torchweft.core import graph as aten_graph
from torchweft.core.graph import add_node, placeholders, viewed
from torchweft.graph.recompute import choose_kept
from torchweft.ir.machine import Machines
from torchweft.lowering.sizes import Sizes

aten = torch.ops.aten


@dataclass(frozen=True)
class Partition:
    """The backward takes the kept inputs, the kept outputs, `saved` values, and then tangents.

    The forward returns its own outputs and then the `saved` values.
    """

    forward: Graph
    backward: Graph
    kept_inputs: list[int]
    kept_outputs: list[int]
    saved: int


def _is_backward(node: Node) -> bool:
    return "backward" in node.meta


def partition(
    joint: Graph, output_count: int, sizes: Sizes, memory_budget: float, machines: Machines
) -> Partition:
    """`joint` returns `output_count` outputs, then gradients."""
    inputs = [node for node in placeholders(joint) if not _is_backward(node)]
    results = aten_graph.outputs(joint)
    outputs, gradients = results[:output_count], results[output_count:]
    later = [node for node in joint.nodes if _is_backward(node)]
    operands = [*(operand for node in later for operand in node.all_input_nodes), *gradients]
    needed = [node for node in dict.fromkeys(operands) if node and not _is_backward(node)]

    # The caller may overwrite any tensor that eager would not hold, so those are kept as copies.
    overwritten = {node.args[0] for node in joint.nodes if node.target is aten_graph.write_back}
    shared = set(map(viewed, needed)).intersection([*inputs, *outputs]) - overwritten
    kept = choose_kept(joint, needed, shared, sizes, memory_budget, machines)
    kept_inputs = [n for n, node in enumerate(inputs) if node in kept & shared]
    kept_outputs = [n for n, node in enumerate(outputs) if node in (kept & shared) - set(inputs)]
    saved = [node for node in joint.nodes if node in kept and node not in shared]

    arguments = [*(inputs[n] for n in kept_inputs), *(outputs[n] for n in kept_outputs), *saved]
    forward = _forward(joint, outputs, saved, visible={*inputs, *outputs})
    return Partition(
        forward, _backward(arguments, later, gradients), kept_inputs, kept_outputs, len(saved)
    )


def _forward(
    joint: Graph, outputs: Sequence[Node], saved: Sequence[Node], visible: Collection[Node]
) -> Graph:
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in joint.nodes:
        if node.op != "output" and not _is_backward(node):
            copies[node] = aten_graph.copy_node(graph, node, copies.__getitem__)
    private = [
        add_node(graph, aten.clone.default, copies[node], like=node)
        if node in visible
        else copies[node]
        for node in saved
    ]
    graph.output([*(copies[node] for node in outputs), *private])
    return graph


def recomputer(graph: Graph, copies: dict[Node, Node]) -> Callable[[Node], Node]:
    """Gives the copy of a node, first making it, and what it needs, if there is none yet."""

    def copy_of(wanted: Node) -> Node:
        pending = [wanted]
        while pending:
            if missing := [
                x
                for x in pending[-1].all_input_nodes
                if x not in copies and pending[-1] not in copies
            ]:
                pending += missing
            elif (node := pending.pop()) not in copies:
                copies[node] = aten_graph.copy_node(graph, node, copies.__getitem__)
                if not {"backward", "in_autograd"} & node.meta.keys():
                    copies[node].meta.update(repeat=True, in_autograd=True)
        return copies[wanted]

    return copy_of


def _backward(
    arguments: Iterable[Node], nodes: Sequence[Node], gradients: Sequence[Node | None]
) -> Graph:
    """A value is recomputed just before its first use, so that it lives as briefly as it can."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in arguments:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = {"type": node.meta["type"]}
    copy_of = recomputer(graph, copies)
    for node in sorted(nodes, key=lambda node: node.op != "placeholder"):
        copy_of(node)
    graph.output([gradient and copy_of(gradient) for gradient in gradients])
    return graph
