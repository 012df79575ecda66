"""A loss over transposed scores, as a loss over their rows.

PyTorch wants the classes second, so people write `cross_entropy(logits.mT, labels)`. It then
copies the scores and their gradient into that order, in which the rows can be neither skipped nor
fused with the product that makes them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweft.compat import private


def by_rows(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """None for any other function, and unless the classes of each label lie side by side."""
    if func not in (F.cross_entropy, F.nll_loss) or len(args) != 2:
        return None
    scores, labels = args
    if not (isinstance(labels, Tensor) and labels.dtype is torch.int64 and scores.dim() > 2):
        return None
    stride = scores.stride(1)  # Comparing a symbol would add a guard.
    is_transposed = private.is_view(scores) and isinstance(stride, int) and stride == 1
    if not is_transposed or labels.shape != (scores.shape[0], *scores.shape[2:]):
        return None
    loss = func(scores.movedim(1, -1).flatten(0, -2), labels.flatten(), **kwargs)
    return loss.view(labels.shape) if loss.dim() else loss
