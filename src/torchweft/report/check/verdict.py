"""What `check` returns."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from torchweft.core.records import KernelSummary
from torchweft.report import wording

Phase = Literal["forward", "backward", "update"]
_MOST_LINES = 6


@dataclass(frozen=True)
class Finding:
    _details: tuple[str, ...]
    problem: Literal["diverges", "nan"] | None = None
    phase: Phase | None = None
    line: str | None = None
    """The user's, as `path:number`."""
    kernel: KernelSummary | None = None

    def adding(self, *details: str) -> Finding:
        return replace(self, _details=(*self._details, *details))


class Verdict(Finding):
    """True if nothing is wrong. Otherwise its fields say where, so far as that is known."""

    @property
    def ok(self) -> bool:
        return self.problem is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.problem is None:
            return "\n  ".join(["ok", *self._details])
        what = "a NaN first appears" if self.problem == "nan" else "Weft diverges from eager"
        rows = [f"{what} in the {self.phase}" if self.phase else what]
        if self.line:
            rows[0] += f", at {self.line}"
            rows += filter(None, [wording.code_at(self.line)])
        if self.kernel:
            rows.append(f"kernel: {self.kernel.name}")
            if others := [line for line in self.kernel.lines if line != self.line]:
                listed = ", ".join(map(wording.place, others[:_MOST_LINES]))
                rows.append(f"which also fuses {listed}" + ", ..." * (len(others) > _MOST_LINES))
        return "\n  ".join([*rows, *self._details])

    __repr__ = __str__
