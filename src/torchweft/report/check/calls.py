"""One call, with its backward, as something that can be run any number of times."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.compat.attributes import is_view
from torchweft.compat.pytree import tree_leaves, tree_map
from torchweft.frontend.snapshot import trees
from torchweft.frontend.snapshot.snapshot import Snapshot
from torchweft.frontend.tracing.tracer import reach_of

Results = dict[str, Tensor]
"""The outputs, and all state that was changed, by name."""


def _has_history(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


def _is_constant_view(value: Any) -> bool:
    return type(value) is Tensor and not value.requires_grad and is_view(value)


class Call:
    """An argument is replaced if it has an autograd history, or could never be rid of one."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], differentiates: bool) -> None:
        self.differentiates, self._arguments = differentiates, (args, kwargs)
        given = tree_leaves(self._arguments)
        self._leaves = {id(x): x.detach().requires_grad_() for x in given if _has_history(x)}
        self._views = [*filter(_is_constant_view, given)]
        self.roots = [(self._leaves.get(id(x), x), f"argument {n}") for n, x in enumerate(args)]
        self.roots += ((x, name) for name, x in kwargs.items())
        self.roots += ((leaf, "an argument") for leaf in self._leaves.values())

    def __call__(
        self,
        function: Callable[..., Any],
        snapshot: Snapshot,
        *contexts: contextlib.AbstractContextManager[Any],
    ) -> Results:
        """The last context is the first to hear of each operator."""
        try:
            with contextlib.ExitStack() as stack:
                for context in contexts:
                    stack.enter_context(context)
                outputs = self.advance(function, snapshot)
                changed = snapshot.changed()
        finally:
            assigned = snapshot.rewind()
        named = {f"output {n}": x for n, x in enumerate(outputs) if x is not None}
        return named | changed | assigned

    def advance(self, function: Callable[..., Any], snapshot: Snapshot) -> list[Tensor | None]:
        args, kwargs = self._arguments
        copies = {key: leaf.clone() for key, leaf in self._leaves.items()}
        if copies := copies | {id(view): view.detach() for view in self._views}:
            args, kwargs = tree_map(lambda x: copies.get(id(x), x), self._arguments)
        outputs = trees.leaves(function(*args, **kwargs))
        if self.differentiates:
            _backward([*filter(_has_history, outputs)], snapshot)
        return [*map(_as_tensor, outputs)]


def _as_tensor(output: Any) -> Tensor | None:
    """A copy, since an output may be state that is about to be restored."""
    if isinstance(output, Tensor):
        return output.detach().clone()
    return torch.tensor(output) if isinstance(output, int | float) else None


class BackwardFails(Exception):
    """As it does when the function has run it already."""


def _backward(outputs: list[Tensor], snapshot: Snapshot) -> None:
    """Random tangents, because ones would hide any fault behind a softmax or a norm."""
    for leaf in _leaves_behind(outputs):
        snapshot.reach(leaf, "a tensor")
        leaf.grad = None
    generator = torch.Generator().manual_seed(0)
    tangents = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in outputs]
    try:
        torch.autograd.backward(outputs, tangents, retain_graph=True)
    except RuntimeError as error:
        if "a second time" in str(error):
            raise BackwardFails from error
        raise


def _leaves_behind(outputs: list[Tensor]) -> list[Tensor]:
    return [x.variable for x in reach_of(outputs) if type(x).__name__ == "AccumulateGrad"]
