"""Compares Weft with eager PyTorch. Every function here ends in `assert_same`.

| To compare                              | Call                          |
| --------------------------------------- | ----------------------------- |
| Two results that the test already has   | `assert_same`                 |
| Any use of `torchweft.compile`          | `compare`, often with `calls` |
| A loop under `training()`               | `compare_training`            |
| Many small functions, compiled as one   | `check`, or `Together`        |
| The exception of a bad call             | `assert_raises_like_eager`    |
"""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import keystr, tree_leaves, tree_map_only, tree_map_with_path

import torchweft


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def fresh_copies(tree):
    """The same values in new tensors, which have no history and no gradient."""
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), tree
    )


def gradients(outputs, *inputs, **settings):
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    loss = sum(out.float().sin().sum() for out in outputs if out.requires_grad)
    return torch.autograd.grad(loss, inputs, allow_unused=True, **settings)


def within(tolerance):
    """Settings for `assert_same`, under which a NaN matches a NaN."""
    return {"rtol": tolerance, "atol": tolerance, "equal_nan": True}


def assert_same(found, expected, **close):
    """The containers match, tensors and floats are close, and anything else is equal.

    `close` holds settings of `torch.testing.assert_close`.
    """

    def assert_leaf(path, theirs, ours):
        place = f"result{keystr(path)}"
        if isinstance(theirs, torch.Tensor | np.ndarray | float | complex):
            assert_close(ours, theirs, msg=lambda fault: f"{place}: {fault}", **close)
        else:
            assert (type(ours), ours) == (type(theirs), theirs), f"{place}: {ours!r} != {theirs!r}"

    tree_map_with_path(assert_leaf, expected, found)


def assert_raises_like_eager(compiled, fn, *args):
    with pytest.raises((IndexError, RuntimeError)) as expected:
        fn(*args)
    with pytest.raises(expected.type) as found:
        compiled(*args)
    assert found.type is expected.type


def _seeded(fn, *args):
    torch.manual_seed(0)
    return fn(*args)


def compare(scenario, *, traced=True, tolerance=1e-4, **options):
    """`scenario(wrap)` passes what is to be compiled through `wrap`. Returns the last report.

    With `traced`, no graph may be left to PyTorch as a whole.
    """
    made = []

    def wrap(fn):
        made.append(torchweft.compile(fn, **{"fullgraph": True, **options}))
        return made[-1]

    expected = _seeded(scenario, lambda fn: fn)
    assert_same(_seeded(scenario, wrap), expected, **within(tolerance))
    report = torchweft.explain(made[-1])
    assert report.compilations
    assert not (traced and any("because" in entry for entry in report.fallbacks)), report.fallbacks
    return report


def calls(fn, *makers):
    """The scenario of calling `fn` on the arguments that each of `makers` gives.

    It returns the outputs, their strides and aliases, the arguments afterwards, and the gradients.
    """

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


def compare_training(loop, **options):
    """Compares what `loop()` returns with and without `training()`. Returns the report."""
    expected = _seeded(loop)
    with torchweft.training(**options) as run:
        found = _seeded(loop)
    assert_same(found, expected, rtol=1e-4, atol=1e-5)
    return torchweft.explain(run)


class Together:
    """Compiles many cases as one function, which costs far less than one each.

    A case is a function followed by its arguments. An operator that falls back would compare
    PyTorch with itself, so that is a failure unless `may_fall_back` is set.
    """

    def __init__(self, cases, *, may_fall_back=False, **options):
        functions = [case[0] for case in cases]
        self.eager = lambda args: [f(*each) for f, each in zip(functions, args, strict=True)]
        self.compiled = torchweft.compile(self.eager, fullgraph=True, **options)
        self.may_fall_back = may_fall_back

    def check(self, cases, tolerance=1e-4):
        """Compares outputs, arguments afterwards, and gradients. Returns the report."""
        args = [case[1:] for case in cases]
        found, expected = (_results(fn, args) for fn in (self.compiled, self.eager))
        faults = []
        for n, pair in enumerate(zip(found, expected, strict=True)):
            try:
                assert_same(*pair, **within(tolerance))
            except AssertionError as fault:
                faults.append(f"case {n}: {fault}")
        assert not faults, "\n\n".join(faults)
        report = torchweft.explain(self.compiled)
        assert self.may_fall_back or not report.fallbacks, report.fallbacks
        return report


def _results(fn, args):
    args = fresh_copies(args)
    outputs = fn(args)
    ends = [y for y in tree_leaves(outputs) if y.requires_grad]
    if ends:
        waves = [torch.arange(y.numel()).cos().view(y.shape).to(y.dtype) for y in ends]
        torch.autograd.backward(ends, waves)
    return [
        {
            "output": output,
            "arguments": given,
            "gradients": [x.grad for x in tree_leaves(given) if torch.is_tensor(x)],
        }
        for output, given in zip(outputs, args, strict=True)
    ]


def check(cases, tolerance=1e-4, **options):
    return Together(cases, **options).check(cases, tolerance)
