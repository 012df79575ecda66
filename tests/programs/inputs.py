"""A program's inputs, described by values that print as Python."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

LAYOUTS = ("contiguous", "transposed", "rotated", "sliced", "padded", "expanded", "offset")


class Argument(NamedTuple):
    tensor: torch.Tensor
    storage: torch.Tensor  # holds the gaps between the tensor's elements too
    leaf: torch.Tensor | None


@dataclass(frozen=True)
class Input:
    shapes: tuple[tuple[int, ...], ...]  # one for each call
    dtype: torch.dtype
    layout: str
    coarse: bool  # multiples of a quarter, which give ties, zeros and exact arithmetic
    gradient: str | None  # "leaf", or "interior" for one that may be written in place
    seed: int

    def make(self, call, widen=False):
        stored_shape, view = _arrange(self.shapes[call], self.layout)
        with torch.device("cpu"):
            storage = self._fill(stored_shape)
        storage = storage.to(torch.get_default_device())
        if widen and storage.is_floating_point():
            storage = storage.double()
        if self.gradient == "interior":
            leaf = storage.requires_grad_()
            storage = leaf.clone()
            return Argument(view(storage), storage, leaf)
        tensor = view(storage).detach().requires_grad_(self.gradient == "leaf")
        return Argument(tensor, storage, tensor if self.gradient else None)

    def _fill(self, shape):
        generator = torch.Generator().manual_seed(self.seed)
        if self.dtype == torch.bool:
            return torch.rand(shape, generator=generator) < 0.5
        if not self.dtype.is_floating_point:
            low = -40 if self.dtype.is_signed else 0
            return torch.randint(low, 100, shape, generator=generator, dtype=self.dtype)
        values = torch.randn(shape, generator=generator, dtype=torch.float64)
        return ((values * 4).round() / 4 if self.coarse else values).to(self.dtype)


def _arrange(shape, layout):
    """The shape to allocate, and the view that turns it into `shape`."""
    if layout == "offset":
        return (math.prod(shape) + 3,), lambda t: t[3:].view(shape)
    if layout == "contiguous" or not shape:
        return shape, lambda t: t
    *outer, last = shape
    return {
        "transposed": (shape[::-1], lambda t: t.permute(*reversed(range(len(shape))))),
        "rotated": ((*shape[1:], shape[0]), lambda t: t.movedim(-1, 0)),
        "sliced": ((*outer, 2 * last + 1), lambda t: t[..., 1::2]),
        "padded": ((*outer, last + 3), lambda t: t[..., 1 : last + 1]),
        "expanded": ((1, *shape[1:]), lambda t: t.expand(shape)),
    }[layout]
