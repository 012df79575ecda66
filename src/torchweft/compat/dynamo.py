"""What Dynamo's graphs hold, and from its private records, why it compiles and ends them."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch._dynamo import eval_frame, utils
from torch._dynamo.guards import GuardBuilder, install_guard
from torch.fx import GraphModule

from torchweft.compat import private

Break = tuple[str, str]
"""The user's line, and the cause."""
PACKAGE = "torch._dynamo."
VMAP_NESTING = {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}
RETURN_NO_VALUE = (
    *VMAP_NESTING,
    "_enter_autocast",
    "_exit_autocast",
    "_set_grad_enabled",
    "lazy_load_decompositions",
    "setitem",
)
PURE_MODULES = frozenset(
    """_operator math torch torch._C torch._C._nn torch._C._linalg torch._C._special torch._C._fft
    torch._ops.aten torch._tensor torch.functional torch.nn.functional
    torch.amp.autocast_mode""".split()
)
"""Their functions reach nothing but their operands."""
_TORCH_FOLDER = f"{Path(torch.__file__).parent}/"
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*)_at_\d+")
_GUARD = re.compile(r"[\d/_!]+: (.*?)(?: +#.*)?$", re.MULTILINE)


def user_line(frames: Iterable[tuple[str, Any]]) -> str | None:
    """The innermost that is not PyTorch's, from files and line numbers with the outermost first."""
    frames = list(frames)
    own = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    return "{}:{}".format(*own[-1]) if own else None


def is_wanted() -> bool:
    """Whether a call is meant to be compiled: it is not being traced, or kept eager by a stance."""
    return eval_frame._stance.stance == "default" and not torch.compiler.is_compiling()


def frame() -> CodeType | None:
    """The code that is being compiled."""
    context = private.TracingContext.try_get()
    return context.traced_code[0] if context and context.traced_code else None


def guard_against_new_hooks() -> None:
    """Dynamo notes each module that has no hooks, but by default never checks that again."""
    context = private.TracingContext.try_get()
    for guard in list(context.guards_context.dynamo_guards) if context else ():
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def first_call() -> str:
    name = getattr(frame(), "co_name", "inner")
    if resumed := _RESUMED.fullmatch(name):
        return f"the rest of {resumed[1]}, after a graph break"
    return "the first call" if name == "inner" else f"the first call of {name}"


def failed_guard() -> str | None:
    metrics = utils.get_metrics_context()
    reason = metrics._metrics.get("recompile_reason") if metrics.in_progress() else None
    if not reason or "BACKEND_MATCH" in reason:
        return None
    guard = _GUARD.match(reason)
    return f"a guard failed: {guard[1] if guard else reason}"


def seconds_so_far() -> float:
    metrics = utils.get_metrics_context()
    return (time.time_ns() - metrics._start_time_ns) / 1e9 if metrics.in_progress() else 0.0


def break_that_ends(graph: GraphModule) -> Break | None:
    reason = getattr(graph, "compile_subgraph_reason", None)
    return _graph_break(reason) if reason and reason.graph_break else None


def _graph_break(reason: Any) -> Break:
    line = user_line((frame.filename, frame.lineno) for frame in reason.user_stack)
    return line or "?", _in_short(reason.reason)


def _in_short(reason: str) -> str:
    if reason.startswith(("generic_jump", "Data-dependent branching")):
        return "a branch on the value of a tensor"
    title = reason.partition("\n")[0]
    names = re.search(r"Explanation: .*?(`[^`\n]+`)", reason)
    return f"{title} ({names[1]})" if names and "`" not in title else title


class Journal:
    """What Dynamo notes from now on. That includes frames of which no backend ever hears."""

    def __init__(self) -> None:
        self._breaks, frames = len(utils.graph_break_reasons), utils._compilation_metrics
        self._last_frame = frames[-1] if frames else None

    def graph_breaks(self) -> list[Break]:
        frames = utils._compilation_metrics
        if not frames or frames[-1] is self._last_frame:
            return []
        new = itertools.takewhile(lambda f: f is not self._last_frame, reversed(list(frames)))
        given_up = [_given_up(frame) for frame in new if frame.fail_reason]
        return [*map(_graph_break, utils.graph_break_reasons[self._breaks :]), *given_up[::-1]]


def _given_up(frame: Any) -> Break:
    file = frame.fail_user_frame_filename or frame.co_filename
    line = f"{file}:{frame.fail_user_frame_lineno or frame.co_firstlineno}" if file else "?"
    text = f"{frame.co_name or 'a function'} is left to PyTorch: {_in_short(frame.fail_reason)}"
    guard = frame.co_name is None and _GUARD.match(frame.recompile_reason or "")
    return line, f"{text}, by {guard[1]}" if guard else text
