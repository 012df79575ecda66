"""A plan as bytes and back, and as text.

The bytes are a header, then JSON in which an array is a tuple and `{"Name": [...]}` is one of a
plan's classes with its fields. Reading builds nothing else. The header has a digest of the classes'
fields, so a plan from a release that defines them otherwise is refused. Running a plan runs the
source code in it: the checksum finds damage, and does not show who wrote the bytes.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import textwrap
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torchweft.core import records
from torchweft.core.errors import PlanError, UnserialisablePlan
from torchweft.ir import plan as classes
from torchweft.ir.plan import Buffer, Live, Plan, View

_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *vars(classes).values(),
        records.KernelSummary,
        records.CallSummary,
        records.Remark,
    )
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and kind is not Live
}
_FIELDS = {kind: [field.name for field in dataclasses.fields(kind)] for kind in _CLASSES.values()}
_MAGIC = b"torchweft plan\n"
_SCHEMA = hashlib.sha256(repr([(k.__name__, f) for k, f in _FIELDS.items()]).encode()).digest()
_DIGEST_BYTES = len(_SCHEMA)
_RENAMED_FIELDS = {
    kind: [
        n
        for n, name in enumerate(names)
        if name in ("label", "line", "lines", "memory")
        or (kind is records.KernelSummary and name == "name")
    ]
    for kind, names in _FIELDS.items()
}
_LONG_FIELDS = frozenset({"source", "units", "routines"})


def to_bytes(plan: Plan) -> bytes:
    """Raises `UnserialisablePlan` if the plan holds an object of this process."""
    body = _SCHEMA + json.dumps(plan, default=_encoded, separators=(",", ":")).encode()
    return _MAGIC + hashlib.sha256(body).digest() + body


def _encoded(value: Any) -> dict[str, list[Any]]:
    if type(value) not in _FIELDS:
        held = value.value if isinstance(value, Live) else value
        name = getattr(held, "__qualname__", None) or f"a {type(held).__name__}"
        raise UnserialisablePlan(f"The plan holds {name}, which exists only in this process.")
    return {type(value).__name__: [getattr(value, name) for name in _FIELDS[type(value)]]}


def from_bytes(data: bytes, renamed: Mapping[str, str] | None = None) -> Plan:
    """Raises `PlanError` for anything but what this release's `to_bytes` gave.

    `renamed` has new names for kernels and for the user's lines, which only reports show.
    """
    if not data.startswith(_MAGIC):
        raise PlanError("These bytes are not a plan.")
    start = len(_MAGIC) + _DIGEST_BYTES
    checksum, body = data[len(_MAGIC) : start], data[start:]
    if hashlib.sha256(body).digest() != checksum:
        raise PlanError("The plan is truncated or altered: its checksum does not match.")
    if not body.startswith(_SCHEMA):
        raise PlanError("The plan comes from another release of Weft. Compile it again.")
    try:
        return json.loads(body[_DIGEST_BYTES:], object_hook=partial(_decoded, renamed or {}))
    except (KeyError, TypeError, ValueError) as error:
        raise PlanError(f"The plan is malformed: {error!r}") from error


def _decoded(renamed: Mapping[str, str], tagged: dict[str, list[Any]]) -> Any:
    ((name, fields),) = tagged.items()
    for n in _RENAMED_FIELDS[kind := _CLASSES[name]]:
        fields[n] = _renamed(fields[n], renamed)
    return kind(*_tuples(fields))


def _renamed(value: Any, names: Mapping[str, str]) -> Any:
    return [_renamed(x, names) for x in value] if type(value) is list else names.get(value, value)


def _tuples(items: list[Any]) -> tuple[Any, ...]:
    return tuple([_tuples(item) if type(item) is list else item for item in items])


def show_plan(plan: Plan) -> str:
    """`%n` is buffer `n`. Sources are left out: the `generate` trace has them."""
    lines = [f"%{n} = {_show_buffer(buffer)}" for n, buffer in enumerate(plan.buffers)]
    lines.append(f"inputs {_show(plan.tensors[: plan.input_count])}")
    lines += (f"{name} {_show(x)}" for name, x in vars(plan).items() if "activations" in name and x)
    lines += (line for step in plan.steps for line in _show_step(step))
    return "\n".join([*lines, f"return {_show(plan.outputs)}"])


def _show_buffer(buffer: Buffer) -> str:
    value = f" = {buffer.value}" if buffer.value else ""
    return f"{buffer.name}: {buffer.dtype}[{buffer.size}] on {buffer.device}{value}"


def _show_step(step: Any) -> Iterator[str]:
    """On one line, with the steps, kernels, nests or members that it holds below it."""
    fields = {name: x for name, x in vars(step).items() if name not in _LONG_FIELDS}
    inner = [x for name in ("steps", "kernels", "nests", "members") for x in _taken(fields, name)]
    listed = (f"{name}={_show(x)}" for name, x in fields.items() if x not in (None, ()))
    yield " ".join([type(step).__name__.lower(), *listed])
    yield from (textwrap.indent(line, "    ") for part in inner for line in _show_step(part))


def _taken(fields: dict[str, Any], name: str) -> tuple[Any, ...]:
    return fields.pop(name) if isinstance(fields.get(name), tuple) else ()


def _show(value: Any) -> str:
    if isinstance(value, View):
        offset = f" + {value.offset}" if value.offset else ""
        return f"%{value.buffer}{_show(value.shape)}:{_show(value.strides)}{offset}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_show, value))}]"
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}({', '.join(map(_show, vars(value).values()))})"
    return str(value)
