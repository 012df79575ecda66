"""The operators that a saved step leaves to PyTorch, by name. A name finds no other Python code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from torchweft.compat.private import OpOverload
from torchweft.core import graph as aten_graph
from torchweft.core.errors import SavedStepError, Unsavable

# These names, and what they do with their arguments, are part of the format.
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "strided_view": aten_graph.strided_view,
    "strided_scatter": aten_graph.strided_scatter,
    "write_back": aten_graph.write_back,
    "get_rng_state": torch.get_rng_state,
    "set_rng_state": torch.set_rng_state,
}


def describe(op: Any) -> dict[str, Any]:
    if isinstance(op, aten_graph.OnCopies):
        return describe(op.op) | {"on_copies_of": op.written}
    if isinstance(op, OpOverload):
        is_pure = op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags
        return {"operator": str(op), "may_draw": not is_pure}
    for name, function in _FUNCTIONS.items():
        if op is function:
            return {"operator": name, "may_draw": "rng" in name}
    raise Unsavable(
        "that is Python code, not a registered operator. Save a step without it (under "
        "DistributedDataParallel, one compiled from the inner module)"
    )


def find(call: Mapping[str, Any]) -> Callable[..., Any]:
    name = call["operator"]
    op: Any = _FUNCTIONS.get(name)
    if op is None:
        op = torch.ops
        for part in name.split("."):
            op = getattr(op, part, None)
        if not isinstance(op, OpOverload):
            raise SavedStepError(
                f"The saved step calls {name}, which is not registered in this process. "
                "Import the library that defines it, then load the step."
            )
    return aten_graph.OnCopies(op, tuple(call["on_copies_of"])) if "on_copies_of" in call else op
