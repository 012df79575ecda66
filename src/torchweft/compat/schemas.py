"""What an operator's schema says about its writes and effects."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchweft.compat.private import OpOverload, declared_effect


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {a.name: value for a, value in zip(op._schema.arguments, args, strict=False)} | {
        **kwargs
    }


def completed(op: OpOverload, args: Sequence[Any]) -> tuple[Any, ...]:
    """With each default of `op` that its functional variant lacks, as `bernoulli` does for `p`."""
    functional = functional_variant(op) or op
    pairs = [*zip(op._schema.arguments, functional._schema.arguments, strict=False)][len(args) :]
    needed = [a for a, b in pairs if not (b.has_default_value() or b.kwarg_only)]
    return (*args, *(argument.default_value for argument in needed))


@functools.cache
def written_arguments(op: OpOverload) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)


def written_tensors(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Batch norm's schemas do not own up to its running statistics."""
    named, written = by_name(op, args, kwargs), written_arguments(op)
    if named.get("training", True):
        written += ("running_mean", "running_var")
    values = [named[name] for name in written if named.get(name) is not None]
    return [x for value in values for x in (value if isinstance(value, tuple | list) else [value])]


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in op._schema.arguments if not a.is_out]


@functools.cache
def functional_variant(op: OpOverload) -> OpOverload | None:
    """The ATen operator that returns what `op` writes: after its own results, if it has any."""
    name = op.overloadpacket.__name__
    plain = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    for packet in (getattr(torch.ops.aten, n, None) for n in (f"{plain}_functional", plain)):
        for overload in packet.overloads() if packet and op.namespace == "aten" else ():
            candidate = getattr(packet, overload)
            if not candidate._schema.is_mutable and _inputs(candidate) == _inputs(op):
                return candidate
    return None


def is_effect(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Nothing says that an operator from outside ATen is pure, so it too runs as in eager."""
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims"):
        return not getattr(op, "is_view", False)
    if torch.Tag.nondeterministic_seeded in op.tags:
        has_dropout = any(argument.name == "dropout_p" for argument in op._schema.arguments)
        return not has_dropout or by_name(op, args, kwargs).get("dropout_p", 0) != 0
    return declared_effect(op) is not None or not (op._schema.returns or op._schema.is_mutable)
