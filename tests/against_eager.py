"""Runs many small cases as one compiled function, which costs far less than one each."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import torchweft


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def _copy(x):
    return x.detach().clone().requires_grad_(x.requires_grad)


def results_of(fn, args):
    """For each case: its outputs, its inputs afterwards, and their gradients."""
    args = tree_map_only(torch.Tensor, _copy, args)
    outputs = fn(args)
    ends = [y for y in tree_leaves(outputs) if y.requires_grad]
    if ends:
        waves = [torch.arange(y.numel()).cos().view(y.shape).to(y.dtype) for y in ends]
        torch.autograd.backward(ends, waves)
    return [
        (output, given, [x.grad for x in tree_leaves(given) if isinstance(x, torch.Tensor)])
        for output, given in zip(outputs, args, strict=True)
    ]


class Together:
    """Each case is a function followed by its arguments."""

    def __init__(self, cases, **options):
        functions = [case[0] for case in cases]
        self.eager = lambda args: [f(*each) for f, each in zip(functions, args, strict=True)]
        self.compiled = torchweft.compile(self.eager, fullgraph=True, **options)

    def check(self, cases, tolerance=1e-4):
        args = [case[1:] for case in cases]
        found, expected = (results_of(fn, args) for fn in (self.compiled, self.eager))
        faults = []
        for n, pair in enumerate(zip(found, expected, strict=True)):
            try:
                assert_close(*pair, rtol=tolerance, atol=tolerance, equal_nan=True)
            except AssertionError as fault:
                faults.append(f"case {n}: {fault}")
        assert not faults, "\n\n".join(faults)
        return torchweft.explain(self.compiled)


def check(cases, tolerance=1e-4, **options):
    return Together(cases, **options).check(cases, tolerance)
