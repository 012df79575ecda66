"""The machine code of a plan: built from its sources, or found in the kernel cache by its key."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchweft.core.errors import PlanError
from torchweft.core.jobs import Jobs
from torchweft.ir.plan import Library
from torchweft.runtime.cache import digest_folder
from torchweft.runtime.processor import Processor, host_processor
from torchweft.runtime.toolchain import build_library, find_library, start_compiling

SUPPORT = Path(__file__).parent / "support"
_LAUNCHER = '#include "launch.c"'


def prepare(routines: Sequence[str], processor: Processor, jobs: Jobs) -> None:
    start_compiling([*routines, _LAUNCHER], SUPPORT, processor, jobs)


def build(
    units: Sequence[str], routines: Sequence[str], processor: Processor, jobs: Jobs | None
) -> Library:
    built = build_library(units, [_LAUNCHER, *routines], SUPPORT, processor, jobs)
    return Library(
        key=Path(built._name).parent.name,
        processor=processor.identity,
        vector_bits=processor.vector_bits,
        l1_bytes=processor.l1_bytes,
        l2_bytes=processor.l2_bytes,
        support=digest_folder(SUPPORT),
        units=tuple(units),
        routines=tuple(routines),
    )


def processor_for(library: Library) -> Processor:
    """This one, with the vector width and the cache sizes that the sources were written for."""
    sizes = {name: getattr(library, name) for name in ("vector_bits", "l1_bytes", "l2_bytes")}
    return replace(host_processor(), **sizes)


def load(library: Library) -> ctypes.CDLL:
    """Builds it again if the cache has lost it, or if another processor built it."""
    if library.support != digest_folder(SUPPORT):
        raise PlanError("The plan's kernels are for another release of Weft. Compile it again.")
    processor = processor_for(library)
    if library.processor == processor.identity and (cached := find_library(library.key)):
        return cached
    return build_library(library.units, [_LAUNCHER, *library.routines], SUPPORT, processor)
