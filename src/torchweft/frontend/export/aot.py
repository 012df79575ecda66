"""Makes a `Joint` of what PyTorch's `aot_export_joint_with_descriptors` returns."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torchweft.compat.export import aot_descriptors as aot
from torchweft.compat.export import aot_state_of
from torchweft.compat.pytree import tree_unflatten
from torchweft.core.descriptors import (
    Buffer,
    Descriptor,
    Gradient,
    Input,
    Mutation,
    Output,
    Parameter,
    Part,
    Tangent,
    Token,
)
from torchweft.core.symbolic import frozen
from torchweft.frontend.export.joint import REACHED_FROM, Joint
from torchweft.frontend.export.signature import (
    GraphSignature,
    TensorSpec,
    flatten_call,
    flatten_result,
    guards_on,
    hints_of,
    whole,
)
from torchweft.frontend.export.split import copied_nodes, refuse

aten = torch.ops.aten


class _Translator:
    """PyTorch counts the leaves of the arguments and of the result, where Weft gives paths."""

    def __init__(self, exported: Any) -> None:
        state = [*map(Parameter, exported.params_spec), *map(Buffer, exported.buffers_spec)]
        args, kwargs = tree_unflatten(range(exported.in_spec.num_leaves), exported.in_spec)
        self.call_structure = flatten_call(args, kwargs)[1]
        self._own: list[Input] = [*flatten_call(args[len(state) :], kwargs)[0]]
        self.arguments: list[Descriptor] = [*state, *self._own]
        result = tree_unflatten(range(exported.out_spec.num_leaves), exported.out_spec)
        self.results = [*flatten_result(result)[0]]

    def __call__(self, theirs: Any, node: Node) -> Descriptor:
        match theirs:
            case aot.ParamAOTInput(target=name):
                return Parameter(name)
            case aot.BufferAOTInput(target=name):
                return Buffer(name)
            case aot.PlainAOTInput(idx=n):
                return self._own[n]
            case aot.PlainAOTOutput(idx=n):
                return self.results[n]
            case aot.TangentAOTInput(output=of):
                return Tangent(self(of, node))
            case aot.GradAOTOutput(grad_of=of):
                return Gradient(self(of, node))
            case aot.InputMutationAOTOutput(mutated_input=of):
                return Mutation(self(of, node))
            case aot.IntermediateBaseAOTOutput(base_of=aot.PlainAOTOutput(idx=n)):
                return Output(f"the base of result {n}")
            case aot.SubclassGetAttrAOTInput() | aot.SubclassGetAttrAOTOutput():
                return Part(self(theirs.base, node), theirs.attr)
            case aot.ForwardTokenAOTInput(idx=0) | aot.ForwardTokenAOTOutput(idx=0):
                return Token("forward")
            case aot.BackwardTokenAOTInput(idx=0) | aot.BackwardTokenAOTOutput(idx=0):
                return Token("backward")
        refuse(node, f"is described as {theirs!r}, which Weft does not know")


def from_pytorch(exported: Any) -> Joint:
    """It reads `exported` and leaves it as it is."""
    translate = _Translator(exported)
    *nodes, returned = copied_nodes(exported.graph_module.graph)
    inputs = {
        translate(node.meta.get("desc"), node): node for node in nodes if node.op == "placeholder"
    }
    values, described = returned.args[0], returned.meta.get("desc", ())
    if not isinstance(values, tuple | list) or len(values) != len(described):
        refuse(
            returned, f"must return a value for each of the {len(described)} in its meta['desc']"
        )
    outputs: dict[Descriptor, Any] = {
        translate(theirs, value if isinstance(value, Node) else returned): value
        for theirs, value in zip(described, values, strict=True)
        if theirs is not None or value is not None
    }
    _refuse_half_decomposed_attention(nodes)
    _mark_phases(nodes)
    graph: Graph = returned.graph
    for descriptor, placeholder in inputs.items():
        for write in [user for user in placeholder.users if _is_write_back(user, placeholder)]:
            outputs = {x: write.args[1] if y is write else y for x, y in outputs.items()}
            outputs[_mutation_of(descriptor)] = write.args[1]
            write.replace_all_uses_with(write.args[1])  # type: ignore[arg-type]
            graph.erase_node(write)
    returned.args = (tuple(outputs.values()),)
    signature = _signature(exported, translate, inputs, outputs)
    return Joint(GraphModule(exported.graph_module, graph), [*inputs], [*outputs], signature)


def _refuse_half_decomposed_attention(nodes: list[Node]) -> None:
    """PyTorch's decomposition of the forward gives the weights in place of their logsumexp."""
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    for node in nodes:
        given: Any = node.args[5] if node.target is backward and len(node.args) > 5 else None
        if isinstance(given, Node) and getattr(given.meta.get("val"), "ndim", 3) != 3:
            refuse(
                node,
                "would give wrong gradients, because its forward was decomposed and left it no "
                "logsumexp. Export again without that operator among the decompositions",
            )


def _mark_phases(nodes: list[Node]) -> None:
    for node in nodes:
        if (tag := node.meta.get("partitioner_tag")) is not None:
            node.meta[REACHED_FROM] = frozenset() if "backward" in tag else None


def _is_write_back(node: Node, placeholder: Node) -> bool:
    """With `keep_inference_input_mutations`, the graph ends by writing to its inputs."""
    is_forward = node.meta.get(REACHED_FROM) is None
    return node.target is aten.copy_.default and node.args[0] is placeholder and is_forward


def _mutation_of(descriptor: Descriptor) -> Descriptor:
    if isinstance(descriptor, Part):
        return Part(_mutation_of(descriptor.of), descriptor.name)
    return Mutation(descriptor)


def _signature(
    exported: Any,
    translate: _Translator,
    inputs: dict[Descriptor, Node],
    outputs: dict[Descriptor, Any],
) -> GraphSignature:
    state, shape_env = aot_state_of(exported), exported.fake_mode.shape_env
    examples = dict(zip(translate.arguments, state.flat_args, strict=True))
    specs = {
        x: TensorSpec.of(y, y.requires_grad) for x, y in examples.items() if isinstance(y, Tensor)
    }
    constants = {x: frozen(y) for x, y in examples.items() if x not in specs}
    hints = hints_of(shape_env, specs.values(), constants.values())
    return GraphSignature(
        arguments=translate.arguments,
        call_structure=translate.call_structure,
        results=translate.results,
        result_structure=exported.out_spec,
        inputs=specs,
        constants=constants,
        outputs=_output_specs(exported, translate, inputs, outputs),
        hints=hints,
        guards=guards_on(shape_env, hints) if hints else [],
        is_grad_enabled=state.needs_autograd or not any(x.requires_grad for x in specs.values()),
    )


def _output_specs(
    exported: Any,
    translate: _Translator,
    inputs: dict[Descriptor, Node],
    outputs: dict[Descriptor, Any],
) -> dict[Descriptor, TensorSpec]:
    metadata = aot_state_of(exported).fw_metadata
    infos = dict(zip(translate.results, metadata.output_info, strict=True))
    results = [x for x in dict.fromkeys(map(whole, outputs)) if isinstance(x, Output)]
    built = metadata.subclass_fw_graph_out_meta[metadata.num_mutated_inp_runtime_indices :]
    specs: dict[Descriptor, TensorSpec] = {}
    for descriptor, creation in zip(results, built, strict=True):
        example = getattr(creation, "original_subclass", None)
        # An edit may have left the output with no example, but hardly its tangent.
        for node in (inputs.get(Tangent(descriptor)), outputs.get(descriptor)):
            if example is None and isinstance(node, Node):
                example = node.meta.get("val")
        if isinstance(example, Tensor):
            requires_grad = descriptor not in infos or infos[descriptor].requires_grad
            specs[descriptor] = TensorSpec.of(example, requires_grad)
    return specs
