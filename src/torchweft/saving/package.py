"""From a finished assembly to the contents of a folder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torchweft.runtime.executable import Executable
from torchweft.runtime.processor import host_processor
from torchweft.saving import codec, library, sources
from torchweft.saving.assembly import Assembly
from torchweft.saving.codec import Reference
from torchweft.saving.folder import Contents
from torchweft.targets.cpu.library import SUPPORT


@dataclass(frozen=True)
class Interface:
    """What the user of a loaded step sees. The trees have a `Reference` for each entry."""

    arguments: Any
    argument_leaves: list[Any]
    result: Any
    weights: Mapping[str, int]
    param_groups: list[dict[str, Any]]
    draws: bool


def package(assembly: Assembly, executable: Executable, interface: Interface) -> Contents:
    own, shared = sources.units_of(assembly, executable.plan)
    built_for = next(iter(executable.plan.libraries), None) or host_processor()
    settings = {name: getattr(built_for, name) for name in ("vector_bits", "l1_bytes", "l2_bytes")}
    references = [x for x in interface.argument_leaves if isinstance(x, Reference)]
    manifest = {
        "arguments": codec.encode(interface.arguments),
        "written": [x.content for x in references if x.tag == "written"],
        "result": codec.encode(interface.result),
        "weights": dict(interface.weights),
        "param_groups": codec.encode(interface.param_groups),
        "draws": interface.draws,
        "entries": [entry.to_json() for entry in assembly.entries],
        "descriptors": [
            {"entry": entry, "kind": type(descriptor).__name__, **asdict(descriptor)}
            for entry, descriptor in assembly.descriptors.items()
        ],
        "stages": [
            {"allocates": stage.allocates, "call": stage.call, "frees": stage.frees}
            for stage in assembly.stages
        ],
        "build": {
            "units": [*own, *shared],
            "settings": settings,
            "may_narrow": True,
            "library": None,
        },
    }
    texts = sources.source_files(own | shared)
    if not any(stage.call for stage in assembly.stages):
        by_value = {x.content for x in references if x.tag == "number"}
        texts |= sources.c_interface(assembly, manifest, by_value)
    state = {assembly.entries[n].name: tensor for n, tensor in assembly.state.items()}
    contents = Contents(manifest, {name: text.encode() for name, text in texts.items()}, state)
    routines = [unit.removesuffix("\n") for unit in shared.values()]  # As the cache knows them.
    library.build(contents, list(own.values()), routines, SUPPORT)
    return contents
