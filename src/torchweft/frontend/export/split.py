"""Checks a graph that may have been edited, and sorts its nodes into a forward and a backward."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from torch.fx import Graph, Node

from torchweft.compat.attributes import is_erased
from torchweft.core.descriptors import Descriptor, Gradient, Mutation, Tangent, Token
from torchweft.core.errors import CaptureError
from torchweft.frontend.export.joint import LINE, REACHED_FROM, Joint
from torchweft.frontend.export.signature import TensorSpec, parts_of, whole

_FORWARD, _BACKWARD = Token("forward"), Token("backward")


def refuse(node: Node, problem: str) -> NoReturn:
    line = node.meta.get(LINE, "?")
    raise CaptureError(f"node `{node.name}`{'' if line == '?' else f' ({line})'} {problem}.")


def is_original(node: Node) -> bool:
    return REACHED_FROM in node.meta


def is_view(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return getattr(getattr(source, "target", None), "is_view", False)


class SplitGraph:
    """A snapshot: later edits of the joint do not reach it."""

    def __init__(self, joint: Joint) -> None:
        self.signature = signature = joint._signature
        nodes = copied_nodes(joint.graph.graph)
        returned = nodes.pop()
        self.attributes = {
            node: _attribute(joint, node)
            for node in nodes
            if node.op in ("get_attr", "call_module")
        }
        self.inputs = _described(
            [node for node in nodes if node.op == "placeholder"], joint.inputs, "inputs", returned
        )
        if not isinstance(returned.args[0], tuple | list):
            refuse(returned, "must return a tuple with a value for each of `outputs`")
        self.outputs = _described(returned.args[0], joint.outputs, "outputs", returned)

        self.specs: dict[Descriptor, TensorSpec] = dict(signature.outputs)
        """Of each tensor that the graph may return."""
        for descriptor, spec in signature.inputs.items():
            self.specs[Mutation(descriptor)] = spec
            self.specs.setdefault(Gradient(descriptor), spec)
        self._check_descriptors(returned)
        present = dict.fromkeys(map(whole, self.outputs))
        self.results = [x for x in present if not isinstance(x, Gradient | Token)]
        """What the forward gives: outputs and mutations."""
        self.mutated = [x.of for x in self.results if isinstance(x, Mutation)]
        self.differentiable = {x.of for x in map(whole, self.inputs) if isinstance(x, Tangent)}

        calls = [node for node in nodes if node.op != "placeholder"]
        later = self._backward_nodes(nodes)
        self.forward = [node for node in calls if node not in later]
        self.backward = [node for node in calls if node in later]
        self.reach = self._reach()
        """For each node of the backward, the results whose tangents make it run."""
        self.aliases = self._aliases()
        """The outputs that are taken as views of another tensor: that one, and the views."""

    def parts(self, descriptor: Descriptor) -> list[Descriptor]:
        source = descriptor.of if isinstance(descriptor, Tangent) else descriptor
        spec = self.signature.inputs.get(source) or self.specs.get(source)
        return parts_of(descriptor, spec.structure) if spec else [descriptor]

    def _check_descriptors(self, returned: Node) -> None:
        signature, tokens = self.signature, [_FORWARD, _BACKWARD]
        given = {whole(x) for x in self.outputs}
        tangents = [Tangent(x) for x in given if x in self.specs and not isinstance(x, Gradient)]
        known = self._all_parts([*signature.inputs, *signature.constants, *tangents, *tokens])
        for descriptor, node in self.inputs.items():
            if descriptor not in known:
                refuse(node, f"is described as {descriptor!r}, which no call can supply")
        known = self._all_parts([*signature.results, *self.specs, *tokens])
        for descriptor in self.outputs:
            if descriptor not in known:
                refuse(returned, f"returns {descriptor!r}, which no call has a place for")
        for descriptor in self._all_parts([*signature.results, *given]):
            if descriptor not in self.outputs:
                refuse(returned, f"no longer returns {descriptor!r}")

    def _all_parts(self, descriptors: Iterable[Descriptor]) -> dict[Descriptor, None]:
        return {part: None for descriptor in descriptors for part in self.parts(descriptor)}

    def _backward_nodes(self, nodes: Sequence[Node]) -> set[Node]:
        """A node that an edit added runs where it stands, unless its operands or users forbid."""
        needs: dict[Node, Node] = {}
        """A tangent, or the backward's token, that each node depends on."""
        for descriptor, node in self.inputs.items():
            if descriptor == _BACKWARD or isinstance(whole(descriptor), Tangent):
                needs[node] = node
        for node in nodes:
            if sources := [needs[x] for x in node.all_input_nodes if x in needs]:
                needs[node] = sources[0]
        early = set()
        for descriptor, value in self.outputs.items():
            if isinstance(value, Node) and (
                descriptor == _FORWARD or whole(descriptor) in self.results
            ):
                if value in needs:
                    refuse(
                        value,
                        f"gives {descriptor!r} in the forward, but depends on "
                        f"`{needs[value].name}`, which only the backward has",
                    )
                early.add(value)

        later, is_late = set(needs), False
        for node in (node for node in nodes if node.op != "placeholder"):
            if is_original(node):
                is_late = node.meta[REACHED_FROM] is not None
            later.update([node] if is_late else [])
        for node in reversed(nodes):
            if node not in needs and (node in early or node not in later):
                later.discard(node)
                early.update(node.all_input_nodes)
        return later

    def _reach(self) -> dict[Node, frozenset[Descriptor]]:
        """Autograd skips what only unused outputs reach, as if it gave zeros.

        That is right for a derivative. What an edit added may be anything, so it runs whenever one
        of its users does.
        """
        nothing: frozenset[Descriptor] = frozenset()
        flowing = {
            node: frozenset([tangent.of])
            for descriptor, node in self.inputs.items()
            if isinstance(tangent := whole(descriptor), Tangent)
        }
        tokens = {self.inputs.get(_BACKWARD)}
        for node in self.backward:
            if (
                node.target is operator.getitem
                and node.args[1] == 0
                and _takes(node.args[0], tokens)
            ):
                tokens.add(node)
            else:
                flowing[node] = nothing.union(*(flowing.get(x, ()) for x in node.all_input_nodes))
        reach: dict[Node, frozenset[Descriptor]] = {}
        for node in reversed(self.backward):
            own = flowing.get(node, nothing) | (node.meta.get(REACHED_FROM) or nothing)
            users = [user for user in node.users if user in reach]
            if is_original(node) and flowing.get(node):
                users = []
            elif own and is_original(node):
                users = [user for user in users if not is_original(user)]
            reach[node] = own.union(*map(reach.__getitem__, users)) or frozenset(
                self.differentiable
            )
        return reach

    def _aliases(self) -> dict[Descriptor, tuple[Descriptor, list[Node]]]:
        """An output with no tangent must still see later writes to what it is a view of.

        In PyTorch's graphs it also gets its gradient that way.
        """
        bases = {
            self.outputs[x]: x
            for x in self.results
            if x in self.outputs and (isinstance(x, Mutation) or x in self.differentiable)
        }
        unwritten = self.signature.inputs.keys() - self.mutated
        bases |= {node: x for x, node in self.inputs.items() if x in unwritten}
        aliases = {}
        for descriptor in self.signature.results:
            spec, node = self.specs.get(descriptor), self.outputs.get(descriptor)
            if spec is None or descriptor in self.differentiable:
                continue
            views: list[Node] = []
            while isinstance(node, Node) and node not in bases and is_view(node):
                views, node = [node, *views], node.args[0]
            if isinstance(node, Node) and node in bases:
                aliases[descriptor] = bases[node], views
            elif spec.requires_grad and self.differentiable:
                last = self.outputs[self.parts(descriptor)[0]]
                if isinstance(last, Node):
                    refuse(last, f"gives {descriptor!r}, which needs a gradient but has no Tangent")
        return aliases


def _takes(node: Any, tokens: set[Any]) -> bool:
    return isinstance(node, Node) and any(x in tokens for x in node.all_input_nodes[:1])


def copied_nodes(original: Graph) -> list[Node]:
    """Copies of the nodes, under their own names. The last is the output."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in original.nodes:
        for operand in node.all_input_nodes:
            if operand.graph is not node.graph or is_erased(operand):
                refuse(node, f"uses `{operand.name}`, which is not in this graph")
            if operand is node:
                refuse(node, "uses itself. After replace_all_uses_with, give it its operand back")
            if operand not in copies:
                refuse(node, f"uses `{operand.name}`, which comes after it")
        if copies and next(reversed(copies)).op == "output":
            refuse(node, "comes after the output. Add it under graph.inserting_before(output)")
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].name = node.name
    if not graph.find_nodes(op="output"):
        raise CaptureError("the graph has no `output` node.")
    return [*copies.values()]


def _attribute(joint: Joint, node: Node) -> Any:
    try:
        return operator.attrgetter(str(node.target))(joint.graph)
    except AttributeError:
        refuse(node, f"names `{node.target}`, which the graph module does not have")


def _described(
    values: Sequence[Any], descriptors: Sequence[Descriptor], role: str, returned: Node
) -> dict[Descriptor, Any]:
    if len(values) != len(descriptors):
        new = [x for x in values if isinstance(x, Node) and not is_original(x)]
        suspect = new[0] if new and role == "inputs" else returned
        refuse(
            suspect,
            f"leaves the graph with {len(values)} {role}, but `joint.{role}` describes "
            f"{len(descriptors)}. Change both together",
        )
    for descriptor, value in zip(descriptors, values, strict=True):
        if not isinstance(descriptor, Descriptor):
            node = value if isinstance(value, Node) else returned
            refuse(node, f"is described as {descriptor!r}, which Weft does not know")
    for descriptor, count in Counter(descriptors).items():
        if count > 1:
            refuse(returned, f"belongs to a graph whose `{role}` has {descriptor!r} {count} times")
    return dict(zip(descriptors, values, strict=True))
