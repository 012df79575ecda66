"""The machine code of a saved step: built with the folder, and built again where it cannot run."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import hashlib
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchweft.core.errors import SavedStepError, ToolchainError
from torchweft.runtime.processor import host_processor
from torchweft.runtime.toolchain import build_library
from torchweft.saving.folder import Contents


def build(
    contents: Contents, units: Sequence[str], shared_units: Sequence[str], include: Path
) -> ctypes.CDLL:
    """Puts a library for this machine into the contents, in place of any other."""
    record = contents.manifest["build"]
    host = host_processor()
    processor = dataclasses.replace(host, **record["settings"])
    if record.get("may_narrow") and host.vector_bits < processor.vector_bits:
        processor = dataclasses.replace(processor, vector_bits=host.vector_bits)
    library = build_library(units, shared_units, include, processor)
    code = Path(library._name).read_bytes()
    if record["library"]:
        del contents.files[record["library"]["file"]]
    # A process that has loaded a path never reads it again, so other code needs another name.
    name = f"step-{hashlib.sha256(code).hexdigest()[:16]}.so"
    contents.files[name], record["library"] = code, {"file": name, "machine": _machine()}
    return library


def load(contents: Contents, folder: Path) -> ctypes.CDLL:
    built: Mapping[str, Any] | None = contents.manifest["build"]["library"]
    cause = "it has no library for this processor"
    if built and built["machine"] == _machine():
        try:
            return _load_copy(contents.files[built["file"]], folder.absolute() / built["file"])
        except OSError as error:
            cause = f"its library does not load here ({error})"
    try:
        return _rebuild(contents)
    except ToolchainError as error:
        raise SavedStepError(
            f"The step in {folder} must be built again from its source, because {cause}. {error}"
        ) from error


def _load_copy(code: bytes, path: Path) -> ctypes.CDLL:
    """Overwriting a library that is loaded would crash the process, so ours is not the folder's."""
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(prefix="torchweft-") as scratch:
        copy = Path(scratch) / path.name
        copy.write_bytes(code)
        return ctypes.CDLL(str(copy))
    return ctypes.CDLL(str(path))  # Some systems run nothing from their temporary folder.


def _rebuild(contents: Contents) -> ctypes.CDLL:
    """From the bytes that were checked, and from nothing else that may lie in the folder."""
    with tempfile.TemporaryDirectory(prefix="torchweft-") as scratch:
        for name, data in contents.files.items():
            if name.startswith("source/"):
                (Path(scratch) / Path(name).name).write_bytes(data)
        units = [f'#include "{unit}.c"' for unit in contents.manifest["build"]["units"]]
        return build(contents, units, [], Path(scratch))


def _machine() -> str:
    return f"{sys.platform} {host_processor().identity}"
