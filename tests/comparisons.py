"""Runs a scenario with and without Weft, and compares all that it returns."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torchweft as weft


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def gradients(outputs, *inputs, **settings):
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    loss = sum(out.float().sin().sum() for out in outputs if out.requires_grad)
    return torch.autograd.grad(loss, inputs, allow_unused=True, **settings)


def whole_graph_fallbacks(report):
    return [entry for entry in report.fallbacks if "because" in entry]


def compare(scenario, *, traced=True, tolerance=1e-4, **options):
    """`scenario(wrap)` passes what is to be compiled through `wrap`. Returns the last report."""
    made = []

    def wrap(fn):
        made.append(weft.compile(fn, **{"fullgraph": True, **options}))
        return made[-1]

    torch.manual_seed(0)
    expected = scenario(lambda fn: fn)
    torch.manual_seed(0)
    assert_close(scenario(wrap), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    report = weft.explain(made[-1])
    assert report.compilations
    assert not (traced and whole_graph_fallbacks(report)), report.fallbacks
    return report


def calls(fn, *makers):
    """The scenario of calling `fn` on the arguments that each of `makers` gives."""

    def scenario(wrap):
        call, seen = wrap(fn), []
        for make in makers:
            args = make()
            given = [x for x in args if torch.is_tensor(x)]
            trained = [x for x in given if x.requires_grad]
            outputs = tree_leaves(call(*args))
            tensors = [x for x in outputs if torch.is_tensor(x)]
            seen += outputs, args, [x.stride() for x in tensors]
            seen.append([(a is b, _shares(a, b)) for a in tensors for b in tensors + given])
            if trained and any(x.requires_grad for x in tensors):
                seen.append(gradients(tensors, *trained))
        return seen

    return scenario


def _shares(a, b):
    return a.untyped_storage() is b.untyped_storage()
