"""Everything a caller can observe of a program, compiled and in eager, and whether they agree."""

from dataclasses import dataclass

import torch

from programs.effects import logged
from programs.rounding import Jitter, default_dtype, distance, largest, widen

# Our error against float64 may be this many times eager's, plus this many ULP of the largest value.
ERROR_MULTIPLE = 4
SCALE_ULPS = 4
JITTERED_RUNS = 3


@dataclass(frozen=True)
class Observation:
    facts: dict[str, object]  # must be equal
    tensors: dict[str, torch.Tensor]  # must be close


def load(source):
    scope = {"__name__": "random_program"}
    exec(compile(source, "<random program>", "exec"), scope)
    return scope


def check_program(source, backend):
    """Raise AssertionError unless the program does the same under the backend as in eager."""
    scope, wide_scope = load(source), load(source)
    widen(wide_scope)
    program = scope["program"]
    torch.compiler.reset()
    compiled = torch.compile(program, backend=backend, fullgraph=True, dynamic=scope["DYNAMIC"])
    for call in range(len(scope["INPUTS"][0].shapes)):
        ours, eager = observe(compiled, scope, call), observe(program, scope, call)
        with default_dtype(torch.float64):
            wide = observe(wide_scope["program"], wide_scope, call, widened=True)
        samples = [eager]
        for seed in range(JITTERED_RUNS):
            with Jitter(seed):
                samples.append(observe(program, scope, call))
        differences = _differing_facts(ours, eager) + _differing_tensors(ours, samples, wide)
        if differences:
            raise AssertionError(f"call {call}: " + "\n".join(differences))


def observe(function, scope, call, widened=False):
    arguments = [description.make(call, widened) for description in scope["INPUTS"]]
    with logged() as log:
        outputs = function(*(argument.tensor for argument in arguments))
        gradients = _gradients(outputs, scope["DIFFERENTIATED_OUTPUTS"], arguments)
    visible = {f"x{number}": argument.tensor for number, argument in enumerate(arguments)}
    results = {f"output {number}": output for number, output in enumerate(outputs)}
    visible |= results

    tensors = results | {
        f"storage of x{n}": argument.storage for n, argument in enumerate(arguments)
    }
    tensors |= {name: gradient for name, gradient in gradients.items() if gradient is not None}
    tensors |= {f"logged {label}": tensor for label, tensor in log}

    facts = {"effect log": [label for label, _ in log]}
    facts |= {f"{name} is None": gradient is None for name, gradient in gradients.items()}
    facts |= {f"type of {name}": (t.dtype, list(t.shape)) for name, t in tensors.items()}
    for name, tensor in visible.items():
        facts[f"{name} requires grad"] = tensor.requires_grad
        if tensor.numel():
            pairs = zip(tensor.shape, tensor.stride(), strict=True)
            facts[f"strides of {name}"] = [stride if size > 1 else None for size, stride in pairs]
            facts[f"aliases of {name}"] = _aliases(tensor, visible)
    return Observation(facts, {name: tensor.detach() for name, tensor in tensors.items()})


def _gradients(outputs, differentiated, arguments):
    leaves = {f"gradient of x{n}": a.leaf for n, a in enumerate(arguments) if a.leaf is not None}
    roots, cotangents = [], []
    for number in differentiated:
        if (output := outputs[number]).requires_grad:
            generator = torch.Generator().manual_seed(number)
            # Values that every floating dtype holds exactly.
            steps = torch.randint(-64, 65, output.shape, generator=generator, device="cpu")
            roots.append(output)
            cotangents.append(steps.to(output.device, output.dtype).mul_(1 / 32))
    if not roots:
        return dict.fromkeys(leaves)
    gradients = torch.autograd.grad(roots, list(leaves.values()), cotangents, allow_unused=True)
    return dict(zip(leaves, gradients, strict=True))


def _aliases(tensor, visible):
    """The tensors that share its storage, and how far from it each starts."""
    return {
        name: other.storage_offset() - tensor.storage_offset()
        for name, other in visible.items()
        if other.numel() and other.untyped_storage() is tensor.untyped_storage()
    }


def _differing_facts(ours, eager):
    return [
        f"{name}: {ours.facts[name]}, in eager {expected}"
        for name, expected in eager.facts.items()
        if name in ours.facts and ours.facts[name] != expected
    ]


def _differing_tensors(ours, samples, wide):
    differences = []
    for name, expected in samples[0].tensors.items():
        actual = ours.tensors.get(name)
        if actual is None or actual.shape != expected.shape:
            continue  # already reported among the facts
        if not expected.is_floating_point():
            if wrong := int((actual != expected).sum()):
                differences.append(f"{name}: {wrong} of {expected.numel()} elements differ")
            continue
        truth, limits = wide.tensors[name], torch.finfo(expected.dtype)
        noise = max(distance(sample.tensors[name], truth) for sample in samples)
        scale = max(largest(truth), limits.smallest_normal)
        allowed = ERROR_MULTIPLE * noise + SCALE_ULPS * limits.eps * scale
        error = distance(actual, truth)
        if not error <= allowed:
            differences.append(f"{name}: error {error:.3g} > {allowed:.3g} at scale {scale:.3g}")
    return differences
