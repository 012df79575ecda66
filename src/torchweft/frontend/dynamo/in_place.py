"""Which compilations belong to a module after `module.compile(backend="weft")`.

PyTorch tells a backend nothing of the module, but the module's call is on the stack.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from typing import Any

from torch.nn import Module

from torchweft.compat.attributes import MODULE_CALL, MODULE_OVERRIDE
from torchweft.core.records import Compilation
from torchweft.core.registry import registry


def is_compiled(module: Any) -> bool:
    return isinstance(module, Module) and getattr(module, MODULE_OVERRIDE) is not None


def note(compilations: Sequence[Compilation]) -> None:
    """Gives them to each module that is compiled in place and is being called."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    calls = (frame for frame in frames if frame.f_code is MODULE_CALL)
    for module in {*filter(is_compiled, (frame.f_locals["self"] for frame in calls))}:
        registry().by_module.setdefault(module, []).extend(compilations)


def compilations_of(module: Module) -> list[Compilation]:
    """Dynamo shares graphs among the modules of a class, so one may have none of its own."""
    known = registry().by_module
    own = known.setdefault(module, [])
    shared = [x for other in known if type(other) is type(module) for x in known[other]]
    return own or shared or own  # An empty list of its own fills up at the first call.
