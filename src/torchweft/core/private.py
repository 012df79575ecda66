"""Every private PyTorch name that Weft leans on, so that a new release is checked in one place."""

import contextlib
from collections.abc import Iterator

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._functorch.autograd_function import autograd_function_apply
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch._guards import TracingContext
from torch._higher_order_ops.effects import _get_effect as declared_effect
from torch._higher_order_ops.effects import _register_effectful_op as declare_effect
from torch._library.fake_class_registry import FakeScriptObject, maybe_to_fake_obj
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import compute_elementwise_output_strides, suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedFakeTensorException,
    UnsupportedOperatorException,
    unset_fake_temporarily,
)
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)
from torch.utils._sympy.functions import Max
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges

disable_dispatch_modes = _disable_current_modes
disable_autocast = torch._C._DisableAutocast
below_autograd = torch._C._AutoDispatchBelowAutograd
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
current_autograd_node = torch._C._current_autograd_node
next_autograd_sequence_number = torch._C._autograd._get_sequence_nr
storage_use_count = torch._C._storage_Use_Count
empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
is_profiling = torch._C._autograd._profiler_enabled
profiler_range = torch._C._profiler._RecordFunctionFast
increment_versions = torch._C._increment_version
set_versions = torch._C._autograd._unsafe_set_version_counter
GlobalStateGuard = torch._C._dynamo.guards.GlobalStateGuard
TensorGuards = torch._C._dynamo.guards.TensorGuards
optimize = torch._dynamo.optimize
set_grad_enabled = torch._C._set_grad_enabled
functorch = torch._C._functorch
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
enter_legacy_vmap = torch._C._vmapmode_increment_nesting
leave_legacy_vmap = torch._C._vmapmode_decrement_nesting
outside_innermost_transform = temporarily_pop_interpreter_stack
TORCH_LIBRARY = torch._C.__file__


@contextlib.contextmanager
def ignoring_saved_tensor_hooks() -> Iterator[None]:
    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


def set_compiling(is_compiling: bool) -> None:
    torch.compiler._is_compiling_flag = is_compiling


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Libraries ask `torch.compiler.is_compiling()` before they check the values of tensors."""
    was_compiling = torch.compiler._is_compiling_flag
    set_compiling(True)
    try:
        yield
    finally:
        set_compiling(was_compiling)


__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeScriptObject",
    "FakeTensor",
    "FakeTensorMode",
    "GuardOnDataDependentSymNode",
    "HigherOrderOperator",
    "LocalSource",
    "Max",
    "OpOverload",
    "OpOverloadPacket",
    "PythonPrinter",
    "ShapeEnv",
    "TorchDispatchMode",
    "TracingContext",
    "UnsupportedFakeTensorException",
    "UnsupportedOperatorException",
    "ValueRanges",
    "autograd_function_apply",
    "compute_elementwise_output_strides",
    "declare_effect",
    "declared_effect",
    "decomposition_table",
    "enable_python_dispatcher",
    "int_oo",
    "is_traceable_wrapper_subclass",
    "maybe_to_fake_obj",
    "no_python_dispatcher",
    "suggest_memory_format",
    "unset_fake_temporarily",
]
