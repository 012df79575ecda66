"""For tracing the user's Python as it runs, where no graph from Dynamo or tape comes first."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from torchweft.compat import private
from torchweft.core.listening import listening
from torchweft.core.options import Options
from torchweft.frontend.origins import user_line
from torchweft.frontend.tracing.recorder import Recorder
from torchweft.frontend.tracing.tracer import Tracer


class PythonRecorder(Recorder):
    """Finds each operator's line on the stack. It is used under `listening`."""

    def __init__(self, fake_mode: Any, options: Options, tracer: Tracer) -> None:
        super().__init__(fake_mode, options, tracer)
        self._move_to = tracer.dispatch_at

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_outermost = sys.getprofile() is not None
        with listening(None):  # What records an operator is long, and none of the user's.
            if is_outermost and op.namespace != "prim" and not private.current_autograd_node():
                self._move_to(user_line(sys._getframe()))
            return super().__torch_dispatch__(op, types, args, kwargs)


class GeneratorListener:
    """Hears Python save and restore PyTorch's generator, as a checkpoint does to draw again.

    `save(state)` gives a position, which `restore` gets back with that state. `refuse` gets the
    verb for any other change.
    """

    def __init__(
        self,
        save: Callable[[Tensor], Any],
        restore: Callable[[Any], None],
        refuse: Callable[[str], None] = lambda verb: None,
    ) -> None:
        self._save, self._restore, self._refuse = save, restore, refuse
        self._positions: dict[int, tuple[Tensor, Any]] = {}

    def __call__(self, frame: FrameType, event: str, value: Any) -> None:
        if frame.f_code.co_filename != torch.random.__file__:
            return
        match event, frame.f_code.co_name:
            case "return", "get_rng_state" if value is not None:
                self._positions[id(value)] = value, self._save(value)
            case "call", "set_rng_state":
                saved = self._positions.get(id(frame.f_locals["new_state"]))
                self._restore(saved[1]) if saved else self._refuse("sets")
            case "call", "manual_seed" | "seed":
                self._refuse("seeds")
