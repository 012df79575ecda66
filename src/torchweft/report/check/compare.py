"""The runs that make up a check, and which of their findings to report."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch

from torchweft.compat.ddp import without_communication
from torchweft.compat.wrapper import unwrapped
from torchweft.core.errors import CaptureError, Untraceable
from torchweft.frontend.snapshot.snapshot import Snapshot
from torchweft.frontend.tape.step import CompiledStep
from torchweft.report.check.calls import BackwardFails, Call, Results
from torchweft.report.check.draws import Replay
from torchweft.report.check.kernels import Inspection, has_nan
from torchweft.report.check.lowerings import LoweringAudit
from torchweft.report.check.modes import Float64
from torchweft.report.check.sessions import Tally, borrowed
from torchweft.report.check.tolerance import Comparison, beyond_rounding
from torchweft.report.check.verdict import Finding, Phase, Verdict

_MOST_EAGER_STEPS = 2
_MOST_SIGHTS = 4
"""Two compile a path. One that turns out to need a cut takes two more."""
_PHASES = get_args(Phase)


def check(compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
    try:
        if isinstance(compiled, CompiledStep):
            # The hooks of `precision` come first, or a snapshot would put them back.
            with (
                compiled._lock,
                without_communication(),
                compiled._autocasting(),
                borrowed(compiled._session) as tally,
            ):
                return _check_step(compiled, Call(args, kwargs, differentiates=False), tally)
        model = unwrapped(compiled)
        call = Call(args, kwargs, differentiates=True)
        attempt = _Check(compiled, call, [(model, type(model).__name__)])
        attempt.run(compiled)  # It also compiles whatever is missing.
        return attempt.verdict(compiled, Inspection())
    except Untraceable as cause:
        raise CaptureError(f"check cannot repeat this call and undo it: {cause}.") from cause


def _check_step(step: CompiledStep, call: Call, tally: Tally) -> Verdict:
    function = step._step
    roots = [*((owner, type(owner).__name__) for owner in step._owners), (function, "step")]

    def compiled(*args: Any, **kwargs: Any) -> Any:
        return step._call(args, kwargs)

    def warmed_up() -> _Check:
        attempt = _Check(function, call, roots)
        for _ in range(_MOST_SIGHTS):
            attempt.run(compiled)
            if not tally.is_uncompiled:
                break
        return attempt

    attempt, notes = warmed_up(), []
    start = attempt.snapshot
    try:
        for _ in range(_MOST_EAGER_STEPS):  # These make an optimizer's state, for one.
            if not tally.has_recorded:
                break
            with torch.compiler.set_stance("force_eager"), start.watching():
                call.advance(function, start)
            attempt = warmed_up()
            notes = ["this is a later step on the same arguments: the next is eager's"]
        return attempt.verdict(
            compiled, Inspection(tally.drawing_lines, tally.updating_lines), *notes
        )
    finally:
        start.rewind()


class _Check:
    def __init__(
        self, eager: Callable[..., Any], call: Call, roots: Sequence[tuple[Any, str]]
    ) -> None:
        self._eager, self._call = eager, call
        self.snapshot = snapshot = Snapshot([*roots, *call.roots])
        self.inspection = Inspection()
        try:
            self._run_eager(snapshot.watching())
        except BackwardFails:
            call.differentiates = False

    def run(self, compiled: Callable[..., Any]) -> None:
        self._found = self._call(compiled, self.snapshot)

    def _run_eager(self, mode: Any, replay: Replay | None = None) -> Results:
        replay = replay or Replay(self.inspection.draws)
        stance = torch.compiler.set_stance("force_eager")
        winding = replay.winding_with_the_generator()
        return self._call(self._eager, self.snapshot, stance, winding, mode, replay)

    def verdict(self, compiled: Callable[..., Any], inspection: Inspection, *notes: str) -> Verdict:
        """Of the latest `run`, which is made once more under inspection."""
        self.inspection = inspection
        self._call(compiled, self.snapshot, inspection.watching())
        finding = self.inspection.divergence
        if not finding and (wrong := self._wrong_results()) is None:
            notes += ("eager could not be given Weft's random numbers, so only kernels count",)
            finding = self._wrong_lowering()
        elif not finding and wrong:
            finding = self._wrong_lowering() or _unplaced(wrong)
        finding = finding or self._nan() or Finding((self._extent(),))
        return Verdict(**vars(finding.adding(*notes)))

    def _wrong_results(self) -> dict[str, Comparison] | None:
        """None where eager's cannot be compared."""
        replay, float64 = Replay(self.inspection.draws), Float64()
        eager = self._run_eager(float64, replay)
        if not replay.has_matched:
            return None
        either, suspects = self._found | eager, {}
        for name in sorted(either, key=lambda name: _PHASES.index(_phase_of(name))):
            kept = self.snapshot.kept.get(name)
            before = kept.before if kept and _phase_of(name) == "update" else None
            absent = kept.before if kept else torch.zeros_like(either[name])
            found, expected = self._found.get(name, absent), eager.get(name, absent)
            comparison = Comparison(found, expected, float64.twin(expected), before)
            if comparison.differs:
                suspects[name] = comparison
        return beyond_rounding(suspects, lambda jitter: self._run_eager(jitter).items())

    def _wrong_lowering(self) -> Finding | None:
        self._run_eager(audit := LoweringAudit())
        if not (finding := audit.finding):
            return None
        for (line, phase), kernel in self.inspection.first_kernels.items():
            if line == finding.line and (phase == "backward") == (finding.phase == "backward"):
                return dataclasses.replace(finding, phase=phase, kernel=kernel)
        return finding

    def _nan(self) -> Finding | None:
        """A NaN that reaches no result is harmless: many formulas mask one."""
        if not (reached := [name for name, value in self._found.items() if has_nan(value)]):
            return None
        if self.inspection.nan:
            return self.inspection.nan.adding(f"eager does the same, and it reaches {reached[0]}")
        given = (name for name, kept in self.snapshot.kept.items() if has_nan(kept.before))
        where = next((f"in {name} before the call" for name in given), "outside the graphs")
        return Finding((f"it is first {where}, and reaches {reached[0]}",), "nan")

    def _extent(self) -> str:
        inspection = self.inspection
        if not inspection.programs:
            return "nothing of this call is compiled: print torchweft.explain(compiled) to see why"
        return (
            f"{len(inspection.kernels)} kernels, {inspection.values} values that they store and "
            f"{len(self._found)} results are as close to float64 as rounding allows"
        )


def _phase_of(result: str) -> Phase:
    if result.startswith("output "):
        return "forward"
    return "backward" if result.endswith(".grad") else "update"


def _unplaced(wrong: dict[str, Comparison]) -> Finding:
    name, comparison = next(iter(wrong.items()))
    details = f"{name} {comparison}", "each kernel agrees with its graph, so the graph is at fault"
    return Finding(details, "diverges", _phase_of(name))
