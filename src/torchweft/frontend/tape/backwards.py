"""What a session does at `backward`, `grad`, and whatever else asks for a tensor's own gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from torchweft.compat import private
from torchweft.core.errors import CaptureError
from torchweft.frontend.compiled import is_compiled
from torchweft.frontend.origins import remark_here
from torchweft.frontend.tape import gradients
from torchweft.frontend.tape.entries import Entry, Key
from torchweft.frontend.tape.modes import HOOKS
from torchweft.frontend.tape.observation import HEAVY, Observation
from torchweft.frontend.tape.operands import Obstacle, are_private, is_viewed
from torchweft.frontend.tape.pending import Pending, computed
from torchweft.frontend.tape.session import Args, Kwargs, Session
from torchweft.frontend.tape.tape import UNKNOWN
from torchweft.frontend.tracing.recorder import tensors_in

_OWN_GRADIENT = "the gradient of an intermediate tensor is asked for"
_REDUCER = "DistributedDataParallel averages the gradients inside the backward"
_UNUSUAL = "PyTorch runs a backward with these arguments"
_gradient_of = attrgetter("grad")


def _sequence(value: Any) -> list[Any]:
    return [value] if value is None or isinstance(value, Tensor) else list(value)


def backward(session: Session, func: Any, args: Args, kwargs: Kwargs) -> None:
    """`Tensor.backward` or `torch.autograd.backward`."""
    roots, tangents = _sequence(args[0]), kwargs.get("gradient", kwargs.get("grad_tensors"))
    retains, inputs = bool(kwargs.get("retain_graph")), kwargs.get("inputs")
    try:
        with private.disable_functions():
            leaves = _leaves(session, inputs)
            earlier = [*map(_gradient_of, leaves)]
            accumulates = any(map(is_not, earlier, repeat(None)))
            if kwargs.get("create_graph") or (accumulates and not all(map(_can_add_to, earlier))):
                raise Obstacle(_UNUSUAL)
            given = roots, tangents if tangents is None else _sequence(tangents), leaves, retains
            found = _defer(session, gradients.of_leaves, given, {}, leaves)
    except Obstacle as obstacle:
        _in_pytorch(session, func, args, kwargs, tensors_in(inputs), str(obstacle))
    else:
        old, new = [], []
        with private.disable_functions():
            for leaf, before, gradient in zip(leaves, earlier, found, strict=True):
                if before is None:
                    leaf.grad = gradient
                elif gradient is not None:
                    old.append(before)
                    new.append(gradient)
            is_watched = not are_private(leaves) and any(map(is_viewed, leaves))
        del leaves, given, found, earlier
        session.after_backward(accumulates=bool(old))
        if old:
            with torch.no_grad():
                session.route(private.add_to_each, (old, new), {})
        if is_watched:
            session.cut("NumPy may write to a weight. Give it a copy")
    session.graph_is_open &= retains or bool(kwargs.get("create_graph"))


def _leaves(session: Session, inputs: Any) -> list[Any]:
    slots = session.tape.slots
    if inputs is None:
        return slots.leaves_at(session.tape.leaves)
    wanted = {slots.by_id.get(id(x)) for x in _sequence(inputs)}
    if not wanted.issubset(session.tape.leaves):
        raise Obstacle(_UNUSUAL)
    return slots.leaves_at([slot for slot in session.tape.leaves if slot in wanted])


def _can_add_to(gradient: Tensor | None) -> bool:
    return gradient is None or not (gradient.is_sparse or gradient.requires_grad)


def grad(session: Session, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`torch.autograd.grad`."""
    roots, inputs = _sequence(args[0]), _sequence(args[1])
    settings = dict(kwargs)
    tangents = settings.pop("grad_outputs", None)
    try:
        if settings.pop("is_grads_batched", False) or isinstance(args[1], dict):
            raise Obstacle(_UNUSUAL)
        given = roots, tangents if tangents is None else _sequence(tangents), inputs
        with private.disable_functions():
            leaves = session.tape.slots.leaves_at(session.tape.leaves)
            return _defer(session, gradients.of_inputs, given, settings, leaves)
    except Obstacle as obstacle:
        return _in_pytorch(session, func, args, kwargs, tensors_in(inputs), str(obstacle))


def _defer(
    session: Session, func: Callable[..., Any], args: Args, kwargs: Kwargs, leaves: Sequence[Any]
) -> Any:
    settings, tape, roots = session.modes(), session.tape, args[0]
    if not all(map(tape.slots.is_result, roots)):
        raise Obstacle(gradients.HISTORY)
    if session.has_reducer:
        raise Obstacle(_REDUCER)
    if gradients.has_hooks(leaves, session.watches_nodes) or settings[HOOKS] is not None:
        raise Obstacle(gradients.HOOKED)
    key = tape.key(func, settings, args, kwargs)
    if (result := session.follow(key)) is UNKNOWN:
        result = _record(session, key, args, kwargs)
    if tape.checkpoints.regions and session.tape is tape and not tape.is_recording:
        with private.without_function_modes(), session:
            tape.checkpoints.repeat_python(tape.entries)
    return result


def _record(session: Session, key: Key, args: Args, kwargs: Kwargs) -> Any:
    session.start_recording(key)
    tape = session.tape
    try:
        gradients.require_own_graph(args[0], tape.slots)
    except Obstacle as obstacle:
        tape.last.obstacles[key] = str(obstacle)
        raise
    with private.without_function_modes():
        result = key[0](*args, **kwargs)
    try:
        outcome = Observation(tape.slots, (), False).outcome(result)
    except Obstacle:
        cause = tape.last.obstacles[key] = "a gradient is sparse"
        session.cut(cause)
        session.list_cut()
    else:
        session.add(key, outcome._replace(work=HEAVY))
    return result


def _in_pytorch(
    session: Session, func: Any, args: Args, kwargs: Kwargs, inputs: Sequence[Tensor], cause: str
) -> Any:
    may_compile = False not in [want_gradient(session, tensor) for tensor in inputs]
    is_news = not (session.was_cut and cause == gradients.HISTORY)
    session.cut(cause if is_news else None, may_compile)
    session.list_cut(cause if is_news else None)
    if session.has_bridges and (bridged := _bridged(tensors_in(args[0]))):
        if inputs or gradients.has_hooks(gradients.leaves_behind(bridged), on_nodes=True):
            raise CaptureError(
                f"{remark_here('').line}: an `autograd.Function` or an extension took a deferred "
                "tensor for the first time in this step, so this gradient cannot be taken. "
                "Run the step again: Weft now computes that tensor in time."
            )
        kwargs = {**kwargs, "retain_graph": True}  # The bridges go through parts of it again.
    return func(*args, **kwargs)


def _bridged(roots: Sequence[Tensor]) -> list[Tensor]:
    """The tensors whose gradient goes to a shell first."""
    leaves = gradients.leaves_behind(roots)
    return [computed(leaf) for leaf in leaves if isinstance(leaf, Pending)]


def want_gradient(session: Session, tensor: Tensor) -> bool:
    """A program's outputs do not depend on each other, so one must end where `tensor` is made.

    Says whether the tape as it stands may be compiled.
    """
    tape = session.tape
    entry: Entry | None
    with private.disable_functions():
        if tape.slots.is_result(tensor):
            entry = tape.entry_that_made(tape.slots.by_id[id(tensor)])
        else:
            held, maker = session.makers.get(id(tensor), (type(None), None))
            entry = maker if held() is tensor else None
        if entry is None or not tensor.requires_grad:
            return True
        entry.cut_after = entry.cut_after or remark_here(_OWN_GRADIENT)
        if not isinstance(tensor, Pending) and is_compiled(tensor.grad_fn):
            raise CaptureError(
                f"{remark_here('').line}: {_OWN_GRADIENT}, but a cut has already compiled what is "
                "computed from it. Ask straight after the tensor is made, or before the value is "
                "read that causes the cut."
            )
    return entry is tape.last or not isinstance(tensor, Pending)


def hook(session: Session, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`register_hook` and `retain_grad`. A leaf's hooks are looked at by the backward."""
    tensor = args[0]
    may_compile = want_gradient(session, tensor)
    tape = session.tape
    has_backward = id(tensor) in tape.slots.by_id and any(map(gradients.is_backward, tape.entries))
    if has_backward or tape.slots.is_result(tensor) or tape.is_rewired(tensor):
        session.cut(gradients.HOOKED, may_compile)
    if func is Tensor.register_hook and is_compiled(tensor.grad_fn):
        # Autograd calls the hooks of all of a node's outputs, even one that has no gradient.
        return func(tensor, lambda gradient: None if gradient is None else args[1](gradient))
    return func(*args, **kwargs)
