"""What a call was like, kept without its data, so that the step can be saved as it was last run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from torchweft.capture.snapshot import trees
from torchweft.core.graph import TensorType
from torchweft.core.symbolic import Values, evaluator


@dataclass(frozen=True)
class _Like:
    kind: TensorType
    requires_grad: bool


def _without_data(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    if leaf.numel() == 1 and leaf.is_cpu:  # The step may branch on its value.
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    is_strided = leaf.layout == torch.strided and not leaf.is_nested
    return _Like(TensorType.of(leaf), leaf.requires_grad) if is_strided else None


class Example:
    """`symbols` has, for each leaf, the expressions of its value or of its shape and strides."""

    def __init__(
        self,
        structure: trees.Structure,
        leaves: Sequence[Any],
        owners: Sequence[Any],
        symbols: Sequence[Sequence[Any]] = (),
    ) -> None:
        self.structure, self._symbols = structure, symbols
        self._leaves = [*map(_without_data, leaves)]
        roots = (owner for owner in owners if isinstance(owner, torch.nn.Module))
        self._training = {module: module.training for root in roots for module in root.modules()}
        self._has_grad = torch.is_grad_enabled()
        self._autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def leaves(self, values: Values) -> list[Any]:
        return [self._leaf(n, values) for n in range(len(self._leaves))]

    def _leaf(self, position: int, values: Values) -> Any:
        leaf, symbols = self._leaves[position], self._symbols and self._symbols[position]
        if not isinstance(leaf, _Like):
            first = symbols[0] if symbols else None
            return values[first.name] if isinstance(first, sympy.Symbol) else leaf
        kind = leaf.kind
        layout = evaluator(symbols)(values) if symbols else (*kind.shape, *kind.strides)
        shape, strides = layout[: len(kind.shape)], layout[len(kind.shape) :]
        empty = torch.empty_strided(shape, strides, dtype=kind.dtype, device=kind.device)
        return empty.requires_grad_(leaf.requires_grad)

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """A step is often saved straight after an evaluation, which is not what it does."""
        now = {module: module.training for module in self._training}
        try:
            for module, is_training in self._training.items():
                module.training = is_training
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(self._has_grad),
                torch.autocast("cpu", *self._autocast),
            ):
                yield
        finally:
            for module, is_training in now.items():
                module.training = is_training
