"""The functions that a session neither defers nor lets run as they come."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from torchweft.compat import private
from torchweft.frontend.tape import backwards, functions, randomness
from torchweft.frontend.tape.modes import current_modes
from torchweft.frontend.tape.pending import Pending, computed
from torchweft.frontend.tape.session import Args, Handler, Kwargs, Session

_ATTRIBUTES: Any = Tensor
_DATA = _ATTRIBUTES.data.__get__
_AFTER_THE_UPDATE = "Read it after the optimizer's step, or choose with torch.where"
_NODE = "`grad_fn` needs PyTorch's own autograd node. Look at `requires_grad` instead"
_SHORT_INDEX = 3


def _read(session: Session, func: Any, args: Args, kwargs: Kwargs) -> Any:
    cause = f"`{functions.name_of(func)}` needs the value of a tensor. {_AFTER_THE_UPDATE}"
    return session.in_pytorch(func, args, kwargs, cause)


def _expose(session: Session, func: Any, args: Args, kwargs: Kwargs) -> Any:
    name = functions.name_of(func)
    cause = f"`{name}` needs the memory of a tensor. Call it after the optimizer's step"
    return session.in_pytorch(func, args, kwargs, cause, exposes=True)


def _run(session: Session, func: Any, args: Args, kwargs: Kwargs) -> Any:
    return func(*args, **kwargs)


def _history(session: Session, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`requires_grad`, `is_leaf` and `grad_fn`."""
    tensor, tape, name = args[0], session.tape, functions.name_of(func)
    session.watches_nodes |= name == "grad_fn"
    with private.disable_subclass_functions():
        if tape.slots.is_result(tensor):
            is_leaf = not tensor.requires_grad or tape.slots.by_id[id(tensor)] in tape.leaves
            if name != "grad_fn" or is_leaf:
                return {"is_leaf": is_leaf, "grad_fn": None}.get(name, tensor.requires_grad)
            entry = tape.entry_that_made(tape.slots.by_id[id(tensor)])
            session.cut(_NODE, may_compile=False)
            session.paths.exclude(entry, _NODE)
        elif not tape.is_rewired(tensor):
            return func(computed(tensor))
    return _read(session, func, args, kwargs)


def _set_requires_grad(session: Session, func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, wanted = args[0], args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
    if session.tape.slots.is_result(tensor):
        result = session.defer(Tensor.requires_grad_, (tensor, wanted), {})
        return result if func is Tensor.requires_grad_ else None
    if id(tensor) in session.tape.slots.by_id and (
        tensor.requires_grad != wanted or session.tape.is_rewired(tensor)
    ):
        session.cut("`requires_grad` changes on a tensor that a deferred call uses")
    return func(*args, **kwargs)


def _set_grad(session: Session, func: Any, args: Args, kwargs: Kwargs) -> None:
    owner, gradient = args
    tape = session.tape
    is_own = tape.slots.is_result(owner)
    if is_own and tape.slots.by_id[id(owner)] not in tape.leaves:
        session.cut("`grad` is set on an intermediate tensor")
    elif not is_own and gradient is not None and tape.slots.is_result(gradient):
        tape.holders.append(owner)
    elif isinstance(gradient, Pending) and not tape.slots.is_result(gradient):
        gradient = computed(gradient)
    with private.disable_subclass_functions():
        func(owner, gradient)


def _set_data(session: Session, func: Any, args: Args, kwargs: Kwargs) -> None:
    """`weight.data *= mask` ends by assigning to `data` the very alias that it read."""
    (tensor, value), tape = args, session.tape
    if isinstance(value, Tensor) and tape.slots.is_result(value):
        entry = tape.entry_that_made(tape.slots.by_id[id(value)])
        if entry.func == _DATA and [*entry.operands] == [tape.slots.by_id.get(id(tensor))]:
            return
    session.postponed.compute(value)
    cause = "`data` is assigned. Use `copy_` under torch.no_grad()"
    session.in_pytorch(func, args, kwargs, cause, exposes=True)


def _index(session: Session, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """An array or a list of positions becomes an input, so that it may differ from call to call."""
    index = args[1]
    parts = index if type(index) is tuple else (index,)
    if any(map(_is_positions, parts)) and session.wants(args):
        parts = tuple(torch.tensor(x, device="cpu") if _is_positions(x) else x for x in parts)
        args = args[0], parts, *args[2:]
    return session.route(func, args, kwargs)


def _is_positions(index: Any) -> bool:
    if type(index) is list:
        return len(index) > _SHORT_INDEX and all(type(item) is int for item in index)
    if type(index).__name__ != "ndarray" or type(index) is not sys.modules["numpy"].ndarray:
        return False
    return index.dtype in (bool, "int64") and index.ndim > 0 and min(index.strides) >= 0


def _draws_now(session: Session, args: Args) -> bool:
    is_one_program = session.fullgraph or session.defers_everything
    is_wanted = session.eager_random and not is_one_program and bool(args)
    return is_wanted and session.wants(args[:1]) and current_modes() is not None


def _dropout(session: Session, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not (_draws_now(session, args) and kwargs["training"] and kwargs["p"]):
        return session.route(func, args, kwargs)
    with private.disable_functions():
        noise = func(randomness.ones_like(args[0]), **{**kwargs, "inplace": False})
    return session.route(Tensor.mul_ if kwargs["inplace"] else Tensor.mul, (args[0], noise), {})


def _random_like(session: Session, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not (args and (_draws_now(session, args) or "generator" in kwargs)):
        return session.route(func, args, kwargs)
    with private.disable_functions():
        like = randomness.ones_like(args[0])
    return func(like, *args[1:], **kwargs)


def _profiler_range(session: Session, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """It is all that a mode sees of DDP, whose reducer and buffers work in C++."""
    if args[0] == "DistributedDataParallel.forward":
        session.has_reducer = True
        if session.tape.written:
            session.cut("DistributedDataParallel may broadcast its buffers")
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        ddp = next(x for x in frames if x.f_code.co_name == "forward").f_locals["self"]
        if ddp.find_unused_parameters or ddp.static_graph:
            _cut_on_return(session, ddp.module, "DistributedDataParallel looks for unused weights")
    return func(*args, **kwargs)


def _cut_on_return(session: Session, module: torch.nn.Module, cause: str) -> None:
    def cut(*_: Any) -> None:
        handle.remove()
        session.outside_the_mode(session.cut, cause)

    handle = module.register_forward_hook(cut, always_call=True)


def _to(session: Session, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Libraries make many calls that change nothing, and those need no entry."""
    if len(args) == 2 and not kwargs and type(args[1]) in (torch.device, torch.dtype):
        with private.disable_subclass_functions():
            if args[1] is args[0].dtype or args[1] == args[0].device:
                return args[0]
    return session.route(func, args, kwargs)


def _table() -> dict[Any, Handler]:
    groups: list[tuple[Any, Handler]] = [
        (functions.READERS, _read),
        (functions.EXPOSERS, _expose),
        (functions.RANDOM_LIKE, _random_like),
        (randomness.DROPOUTS, _dropout),
        ([private.set_grad_enabled, private.leave_profiler_range], _run),
        ([private.enter_profiler_range], _profiler_range),
        ([getattr(Tensor, x).__get__ for x in ("requires_grad", "is_leaf", "grad_fn")], _history),
        ([Tensor.requires_grad_, _ATTRIBUTES.requires_grad.__set__], _set_requires_grad),
        ([_ATTRIBUTES.grad.__set__], _set_grad),
        ([_ATTRIBUTES.data.__set__], _set_data),
        ([Tensor.to], _to),
        ([Tensor.__getitem__, Tensor.__setitem__], _index),
        ([Tensor.backward, torch.autograd.backward], backwards.backward),
        ([torch.autograd.grad], backwards.grad),
        ([Tensor.register_hook, Tensor.retain_grad], backwards.hook),
        ([Tensor.register_post_accumulate_grad_hook], backwards.hook),
    ]
    return {func: handler for group, handler in groups for func in group}


HANDLERS: Mapping[Any, Handler] = MappingProxyType(_table())
