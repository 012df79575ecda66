"""Every private PyTorch name that Weft leans on, so that a new release is checked in one place."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo import eval_frame
from torch._dynamo.source import LocalSource
from torch._functorch.autograd_function import autograd_function_apply
from torch._functorch.pyfunctorch import (
    temporarily_clear_interpreter_stack,
    temporarily_pop_interpreter_stack,
)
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
    in_kernel_invocation_manager,
    unset_fake_temporarily,
)
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    free_unbacked_symbols,
    guard_or_false,
    rebind_unbacked,
)
from torch.nn.modules.module import _has_any_global_hook as has_global_module_hooks
from torch.optim import lr_scheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._device import DeviceContext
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
TensorGuards = torch._C._dynamo.guards.TensorGuards
dict_version = torch._C._dynamo.guards.dict_version
optimize = torch._dynamo.optimize
set_grad_enabled = torch._C._set_grad_enabled
set_range = ShapeEnv._update_var_to_range
functorch = torch._C._functorch
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
enter_legacy_vmap = torch._C._vmapmode_increment_nesting
leave_legacy_vmap = torch._C._vmapmode_decrement_nesting
outside_innermost_transform = temporarily_pop_interpreter_stack
TORCH_LIBRARY = torch._C.__file__
outside_transforms = temporarily_clear_interpreter_stack
are_transforms_active = torch._C._are_functorch_transforms_active
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_flash_attention_enabled = torch._C._get_flash_sdp_enabled
is_jit_tracing = torch._C._is_tracing
saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
dispatch_mode_count = torch._C._len_torch_dispatch_stack
has_storage = torch._C._has_storage
disable_functions = torch._C.DisableTorchFunction
disable_subclass_functions = torch._C.DisableTorchFunctionSubclass
push_function_mode = torch._C._push_on_torch_function_stack
forbid_data_access = torch._C._set_throw_on_mutable_data_ptr
is_view = torch.Tensor._is_view
make_shell = torch.Tensor._make_wrapper_subclass
lazy_clone = torch._lazy_clone
swap_contents = torch._C._swap_tensor_impl
use_count = torch._C.TensorBase._use_count  # type: ignore[attr-defined]
DelayedError = torch._C._functions.DelayedError
ErrorNode = torch._C._functions.Error  # type: ignore[attr-defined]
enter_profiler_range = torch.ops.profiler._record_function_enter_new
leave_profiler_range = torch.ops.profiler._record_function_exit._RecordFunction
is_all_true = torch._is_all_true
assume = torch._check
add_to_each = torch._foreach_add_
nn_functions = torch._C._nn
RUNS_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_is_function_mode_enabled = torch._C._is_torch_function_mode_enabled
_function_mode_at = torch._C._get_function_stack_at
_function_mode_count = torch._C._len_torch_function_stack
_EAGER_STANCE = eval_frame.DynamoStance("force_eager")


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True  # Otherwise PyTorch refuses to run one under the mode.


class QuietShapeEnv(ShapeEnv):
    """It notes no line for a symbol or a guard. To find one, PyTorch imports all of its export."""

    def _get_user_frame(self) -> None:
        return None


def function_modes() -> list[Any]:
    """The outermost first."""
    return [*map(_function_mode_at, range(_function_mode_count()))]


def has_function_mode(kind: type) -> bool:
    count = _function_mode_count()
    return count > 0 and any(isinstance(mode, kind) for mode in function_modes())


def innermost_function_mode() -> Any:
    return _is_function_mode_enabled() and _function_mode_at(_function_mode_count() - 1)


def set_function_modes(modes: Sequence[Any]) -> None:
    while _function_mode_count():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        push_function_mode(mode)


def remove_function_mode(mode: Any) -> None:
    """Wherever it is on the stack, and whether or not it is there."""
    if innermost_function_mode() is mode:
        torch._C._pop_torch_function_stack()
    else:
        set_function_modes([other for other in function_modes() if other is not mode])


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """With none on the stack, but ready for new ones."""
    modes = function_modes()
    try:
        set_function_modes([])
        with torch._C._EnableTorchFunction():
            yield
    finally:
        set_function_modes(modes)


@contextlib.contextmanager
def without_jit_tracer() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    try:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    stack = []
    try:
        while hooks := saved_tensor_hooks(True):
            stack.append(hooks)
            torch._C._autograd._pop_saved_tensors_default_hooks()
        yield
    finally:
        for hooks in reversed(stack):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


@contextlib.contextmanager
def with_every_dispatch_key() -> Iterator[None]:
    """Undoes what the dispatcher has turned off on its way down to `__torch_dispatch__`."""
    with torch._C._ForceDispatchKeyGuard(*_DEFAULT_KEYS):
        yield


def _default_keys() -> tuple[Any, Any]:
    keys, key = torch._C.DispatchKeySet, torch._C.DispatchKey
    included = keys(key.BackendSelect) | keys(key.ADInplaceOrView)
    return included, keys(key.AutocastCPU) | keys(key.AutocastCUDA)


_DEFAULT_KEYS = _default_keys()


@contextlib.contextmanager
def on_meta_tensors(fake_mode: FakeTensorMode) -> Iterator[None]:
    """Operators take fake tensors for the meta tensors that they are, and run no Python."""
    with no_python_dispatcher(), disable_functions(), in_kernel_invocation_manager(fake_mode):
        yield


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """They log a traceback for each operator that they refuse, even if the caller expects it."""
    log = logging.getLogger(FakeTensor.__module__)

    def is_shown(record: logging.LogRecord) -> bool:
        return not record.exc_info

    log.addFilter(is_shown)
    try:
        yield
    finally:
        log.removeFilter(is_shown)


def keep_dynamo_out() -> Any:
    """Gives what `let_dynamo_in` needs. The stance is the whole process's."""
    before, eval_frame._stance = eval_frame._stance, _EAGER_STANCE
    return None if before is _EAGER_STANCE else before


def let_dynamo_in(stance: Any) -> None:
    if stance is not None:
        eval_frame._stance = stance


def register_hook(tensor: torch.Tensor, hook: Callable[..., Any]) -> None:
    with disable_functions():
        tensor.register_hook(hook)


def node_has_hooks(node: Any) -> bool:
    """All the Python hooks of a node share one table, which a new handle shows."""
    for register in (node.register_hook, node.register_prehook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def _saved_names(node: Any) -> list[str]:
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return ["saved_tensors"]
    return [name.removeprefix("_raw") for name in dir(node) if name.startswith("_raw_saved_")]


def saves_tensors(node: Any) -> bool:
    return bool(_saved_names(node))


def saved_tensors_of(node: Any) -> list[torch.Tensor]:
    saved = (getattr(node, name) for name in _saved_names(node))
    return [x for each in saved for x in (each if type(each) is tuple else [each]) if x is not None]


def has_lost_saved_tensors(node: Any) -> bool:
    """Whether a backward has freed them, or something has written to them since."""
    try:
        for name in _saved_names(node):
            getattr(node, name)
    except RuntimeError:
        return True
    return False


def checkpoint_frame(pack_hook: Any) -> Any:
    """None unless the hook is that of `torch.utils.checkpoint`."""
    if not getattr(pack_hook, "__qualname__", "").startswith("_checkpoint_hook."):
        return None
    return inspect.getclosurevars(pack_hook).nonlocals["frame"]


def checkpoint_inputs(frame: Any) -> Sequence[Any]:
    if hasattr(frame, "get_inputs"):
        return frame.get_inputs()
    context = frame.input_saver.grad_fn
    return context.get_args(context.saved_tensors)


def unhooked_step(kind: type[torch.optim.Optimizer]) -> Any:
    step = kind.step
    while getattr(step, "hooked", False):
        step = step.__wrapped__  # type: ignore[attr-defined]
    return step


def optimizer_hook_count(optimizer: torch.optim.Optimizer) -> int:
    own = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    return own + len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks)


def is_schedulers_wrapper(step: Any) -> bool:
    """It only notes that the optimizer has stepped."""
    return inspect.isfunction(step) and step.__code__.co_filename == lr_scheduler.__file__


def active_ddp() -> Any:
    """The one whose module is being called."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


@contextlib.contextmanager
def ignoring_saved_tensor_hooks() -> Iterator[None]:
    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


@contextlib.contextmanager
def compiling(is_compiling: bool = True) -> Iterator[None]:
    """Libraries ask `torch.compiler.is_compiling()` before they check the values of tensors."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, is_compiling
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before
