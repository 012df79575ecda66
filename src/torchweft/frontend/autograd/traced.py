"""A function as the graphs to compile. It is plain data, so the cache of programs can hold it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchweft import pipeline
from torchweft.compat import private
from torchweft.core.devices import HOST
from torchweft.core.graph import TensorType
from torchweft.core.records import GraphRecord
from torchweft.frontend.autograd.joint import Argument, Function, JointTrace, trace_joint
from torchweft.frontend.tracing.tracer import Tracer
from torchweft.graph.partition import Partition
from torchweft.lowering.sizes import Facts, Sizes
from torchweft.targets.registry import Targets


@dataclass(frozen=True)
class Traced:
    joint: JointTrace
    """Its graph is now that of the forward alone."""
    parts: Partition | None
    """Set if there is a backward to run later."""
    is_step: bool
    facts: Facts
    is_on_host: bool
    """On a GPU, what PyTorch traces also depends on the model of the GPU."""


def trace(
    function: Function,
    arguments: Sequence[Argument],
    tracer: Tracer,
    record: GraphRecord,
    is_step: bool = False,
) -> Traced:
    """With `is_step` the function may hold a backward, and its results may be far apart."""
    options, sizes = tracer.recorder.options, Sizes(tracer.recorder.fake_mode.shape_env)
    targets, parts = Targets.local(options), None
    pipeline.start_building(targets, record)
    with private.ignoring_saved_tensor_hooks():  # They are the caller's, for real tensors.
        joint = trace_joint(function, arguments, tracer)
    if joint.differentiable:
        parts = pipeline.prepare_joint(joint.graph, targets, options, sizes, joint.output_count)
        forward = parts.forward
    elif is_step:
        forward = pipeline.prepare_step(joint.graph, targets, options, sizes)
    else:
        forward = pipeline.prepare_inference(joint.graph, targets, options, sizes)
    kinds = (node.meta.get("type") for node in joint.graph.nodes)
    is_on_host = all(kind.device.type == HOST for kind in kinds if isinstance(kind, TensorType))
    record.finish("capture")
    return Traced(replace(joint, graph=forward), parts, is_step, sizes.facts(), is_on_host)
