"""Weft, a training compiler for PyTorch."""

from torchweft._api import (
    compile,
    compile_step,
    explain,
    last_backward_traces,
    last_traces,
    register_effect,
    register_lowering,
)
from torchweft.core.errors import CaptureError, ToolchainError, WeftError

__all__ = [
    "CaptureError",
    "ToolchainError",
    "WeftError",
    "compile",
    "compile_step",
    "explain",
    "last_backward_traces",
    "last_traces",
    "register_effect",
    "register_lowering",
]
