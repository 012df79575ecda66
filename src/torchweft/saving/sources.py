"""The text files of a saved step: its C, and what a program in C needs to train with it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from torchweft.ir.plan import Plan
from torchweft.runtime.toolchain import COMPILE_FLAGS
from torchweft.saving.assembly import Assembly
from torchweft.saving.c_text import C_TYPES, c_string, sizes
from torchweft.saving.entries import GENERATOR, SEED, Entry, Role
from torchweft.targets.cpu.library import SUPPORT

_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


@dataclass(frozen=True)
class _Parameter:
    """Of `weft_step_call`."""

    entry: int
    name: str
    declaration: str
    address: str
    summary: str
    is_required: bool


def units_of(assembly: Assembly, plan: Plan) -> tuple[dict[str, str], dict[str, str]]:
    """By name: the library's own translation units, and those that are the same in every one."""
    kernels = [unit for library in plan.libraries for unit in library.units]
    routines = [unit for library in plan.libraries for unit in library.routines]
    stages = _render(
        "stages.c",
        entries=assembly.entries,
        check=assembly.check,
        stages=assembly.stages,
        segments=assembly.segments,
        nests=dict.fromkeys(name for x in assembly.segments for name in x.tables.functions),
    )
    own = {f"kernels{n}": unit for n, unit in enumerate(kernels)} | {"stages": stages}
    return own, {f"routines{n}": unit + "\n" for n, unit in enumerate(routines)}


def source_files(units: Mapping[str, str]) -> dict[str, str]:
    """The units and all that they include."""
    files = {f"{name}.c": text for name, text in units.items()}
    unread = list(files.values())
    while unread:
        for name in _INCLUDE.findall(unread.pop()):
            if name not in files:
                files[name] = (SUPPORT / name).read_text(encoding="utf-8")
                unread.append(files[name])
    return {f"source/{name}": text for name, text in files.items()}


def c_interface(
    assembly: Assembly, manifest: Mapping[str, Any], by_value: set[int]
) -> dict[str, str]:
    """`by_value` are the entries of the arguments that are numbers."""
    entries, build = assembly.entries, manifest["build"]
    parameters = [
        _parameter(n, entries[n], f"{role}{place}", n in by_value, n in manifest["written"])
        for role in (Role.ARGUMENT, Role.RESULT)
        for place, n in enumerate(n for n in assembly.descriptors if entries[n].role is role)
    ]
    context = {
        "entries": entries,
        "stages": assembly.stages,
        "parameters": parameters,
        "signature": ", ".join(["WeftStep *step", *(p.declaration for p in parameters)]),
        "aliases": {name: n for name, n in manifest["weights"].items() if entries[n].name != name},
        "draws": manifest["draws"],
        "SEED": SEED,
        "GENERATOR": GENERATOR,
    }
    flags = [flag for flag in COMPILE_FLAGS if not flag.endswith("=native")]
    settings = build["settings"] | {"vector_bits": "$(VECTOR_BITS)"}
    flags += (f"-D{name.upper()}={value}" for name, value in settings.items())
    makefile = {"flags": flags, "units": [*build["units"], "weft_step"], **build["settings"]}
    return {
        "weft_step.h": _render("weft_step.h", **context),
        "source/weft_step.c": _render("weft_step.c", **context),
        "Makefile": _render("Makefile", **makefile),
    }


def _parameter(n: int, entry: Entry, name: str, is_number: bool, is_written: bool) -> _Parameter:
    kind, summary = C_TYPES.get(entry.dtype, "void"), _summary(entry)
    summary += f", {c_string(entry.name)} in Python" if entry.name else ""
    if is_number:
        return _Parameter(n, name, f"{kind} {name}", f"&{name}", summary, False)
    qualifier = "const " if entry.role is Role.ARGUMENT and not is_written else ""
    return _Parameter(n, name, f"{qualifier}{kind} *{name}", name, summary, entry.bytes > 0)


def _summary(entry: Entry) -> str:
    text = f"{str(entry.dtype).removeprefix('torch.')}{list(entry.shape) or ''}"
    is_dense = entry.strides == Entry.dense(entry.role, entry.dtype, entry.shape).strides
    return text if is_dense else f"{text} with strides {list(entry.strides)}"


def _geometry(entry: Entry) -> str:
    width, dense = entry.dtype.itemsize, Entry.dense(entry.role, entry.dtype, entry.shape)
    lists = sizes(entry.shape), sizes(entry.strides, width), sizes(dense.strides, width)
    return f"{width}, {len(entry.shape)}, {', '.join(lists)}"


def _description(entry: Entry) -> str:
    """How safetensors describes the entry, as far as the number at which its bytes start."""
    sample = safetensors.torch.save({"": torch.empty(0, dtype=entry.dtype, device="cpu")})
    fields = {
        "dtype": json.loads(sample[8:])[""]["dtype"],
        "shape": entry.shape,
        "data_offsets": [],
    }
    text = json.dumps({entry.name: fields}, ensure_ascii=False, separators=(",", ":"))
    return text.removeprefix("{").removesuffix("]}}")


def _render(name: str, **context: Any) -> str:
    import jinja2  # Only here, so that no training run waits for it.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "support"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        c_string=c_string, summary=_summary, geometry=_geometry, description=_description
    )
    return environment.get_template(f"{name}.jinja").render(context)
