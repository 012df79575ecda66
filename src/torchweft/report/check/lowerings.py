"""Finds an operator that was rewritten wrongly, which no kernel shows: its graph is wrong too."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from torchweft.compat import private
from torchweft.compat.attributes import sequence_number_of
from torchweft.compat.pytree import tree_map_only
from torchweft.core.registry import registry
from torchweft.frontend.origins import user_line
from torchweft.frontend.tracing.recorder import tensors_in
from torchweft.lowering.decompositions import DECOMPOSITIONS
from torchweft.lowering.table import LOWERINGS
from torchweft.report.check.tolerance import Comparison, beyond_rounding
from torchweft.report.check.verdict import Finding


class LoweringAudit(private.DispatchMode):
    """Runs each operator that Weft writes in terms of others beside what it writes."""

    def __init__(self) -> None:
        super().__init__()
        self.finding: Finding | None = None
        self._lines: dict[int, str] = {}
        """By the sequence number of an autograd node, the line that made it."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, node = kwargs or {}, private.current_autograd_node()
        line = user_line(sys._getframe())
        if node is None:
            self._lines.setdefault(private.next_autograd_sequence_number() - 1, line)
        else:
            line = self._lines.get(sequence_number_of(node), line)
        registered = registry().lowerings.get(op)
        rule = registered or (None if op in LOWERINGS else DECOMPOSITIONS.get(op))
        if not rule or self.finding:
            return op(*args, **kwargs)
        copies, copied_kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
        result = op(*args, **kwargs)
        if wrong := _difference(lambda: rule(*copies, **copied_kwargs), result):
            whose = "the lowering registered for" if registered else "Weft's decomposition of"
            detail = f"{whose} {op} is wrong: its result {wrong}"
            self.finding = Finding((detail,), "diverges", "backward" if node else "forward", line)
        return result


def _difference(lowered: Any, result: Any) -> Comparison | None:
    """The operator may have no float64 form, so its own result is the reference."""
    found = lowered()
    pairs = zip(tensors_in(found), tensors_in(result), strict=False)
    suspects = dict(enumerate(Comparison(x, eager, eager) for x, eager in pairs))

    def jittered(mode: Any) -> Any:
        """The result, moved as far as other roundings move the lowering."""
        with mode:
            moved = lowered()
        triples = zip(*map(tensors_in, (result, moved, found)), strict=False)
        return [(n, x + (a - b)) for n, (x, a, b) in enumerate(triples) if x.is_floating_point()]

    return next(iter(beyond_rounding(suspects, jittered).values()), None)
