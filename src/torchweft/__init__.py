"""Weft, a training compiler for PyTorch."""

from torchweft import descriptors
from torchweft._api import (
    check,
    compile,
    compile_step,
    explain,
    last_backward_traces,
    last_traces,
    load_step,
    register_effect,
    register_lowering,
    training,
)
from torchweft.core.errors import (
    CaptureError,
    InternalError,
    SavedStepError,
    ToolchainError,
    WeftError,
)
from torchweft.frontend.export.compiled import compile_joint
from torchweft.frontend.export.export import export_joint
from torchweft.frontend.export.joint import Joint

__all__ = [
    "CaptureError",
    "InternalError",
    "Joint",
    "SavedStepError",
    "ToolchainError",
    "WeftError",
    "check",
    "compile",
    "compile_joint",
    "compile_step",
    "descriptors",
    "explain",
    "export_joint",
    "last_backward_traces",
    "last_traces",
    "load_step",
    "register_effect",
    "register_lowering",
    "training",
]
