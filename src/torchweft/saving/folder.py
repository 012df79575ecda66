"""A saved step on disk. It appears whole or not at all, and each file is checked before use."""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from torchweft.core.errors import SavedStepError

KIND, FORMAT = "torchweft step", 1
MANIFEST, STATE = "manifest.json", "state.safetensors"
_ARCHIVE = "build/libweft_step.a"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass
class Contents:
    """`files` are all but the manifest and the state, by their paths within the folder."""

    manifest: dict[str, Any]
    files: dict[str, bytes]
    state: dict[str, Tensor]


def read(folder: Path) -> Contents:
    """The tensors of the state may be mapped from their file."""
    try:
        manifest = _read_manifest(folder)
        if isinstance(manifest.get("format"), int) and manifest["format"] > FORMAT:
            raise SavedStepError(
                f"The step in {folder} has format {manifest['format']}, which is newer than "
                f"this release of Weft reads ({FORMAT}). Upgrade torchweft."
            )
        if manifest.pop("checksum", None) != _checksum(manifest):
            raise SavedStepError(f"{folder / MANIFEST} was altered: its checksum does not match.")
        listed = manifest.pop("files")
        for name, expected in listed.items():
            _verify(folder, name, expected)
        files = {name: (folder / name).read_bytes() for name in listed if name != STATE}
        return Contents(manifest, files, safetensors.torch.load_file(folder / STATE))
    except (OSError, safetensors.SafetensorError) as error:
        raise SavedStepError(f"Cannot read the step in {folder}: {error}") from error


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        lack = f"{MANIFEST} is missing" if folder.is_dir() else "there is no such folder"
        lack = "it is a file, and a step is a folder" if folder.is_file() else lack
        raise SavedStepError(f"{folder} is not a saved step: {lack}.")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise SavedStepError(f"{path} is truncated or altered: {error}.") from error
    if not isinstance(manifest, dict) or manifest.get("kind") != KIND:
        raise SavedStepError(f"{path} is not the manifest of a saved step.")
    return manifest


def _verify(folder: Path, name: str, expected: dict[str, Any]) -> None:
    path = folder / name
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise SavedStepError(f"{folder / MANIFEST} lists {name}, which is outside the folder.")
    if not path.is_file():
        raise SavedStepError(f"{path} is missing from the saved step.")
    if (size := path.stat().st_size) < expected["bytes"]:
        raise SavedStepError(f"{path} is truncated: it has {size} of {expected['bytes']} bytes.")
    if _fingerprint(path) != expected:
        raise SavedStepError(f"{path} was altered: its checksum does not match the manifest's.")


def _fingerprint(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "bytes": file.tell()}


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def write(contents: Contents, folder: Path) -> None:
    """Replaces an earlier step in the folder, and keeps whatever else the user has put there."""
    try:
        target = folder.resolve()
        replaced = _files_to_replace(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as scratch:
            draft = Path(scratch) / "step"
            draft.mkdir()
            if target.exists():
                _copy_others(target, draft, replaced)
            _fill(draft, contents)
            _put_in_place(draft, target)
    except (OSError, safetensors.SafetensorError) as error:
        raise SavedStepError(f"Cannot save the step in {folder}: {error}") from error


def _files_to_replace(target: Path) -> set[Path]:
    if Path.cwd().is_relative_to(target):
        raise OSError("saving replaces the folder, so it cannot hold the working directory")
    if not target.exists() or not any(target.iterdir()):
        return set()
    try:
        listed = _read_manifest(target).get("files")
        if not isinstance(listed, dict):
            raise SavedStepError(f"{target / MANIFEST} lists no files.")
    except SavedStepError as error:
        raise OSError(f"it is not empty, and {error} Choose another folder.") from error
    return {target / name for name in (MANIFEST, _ARCHIVE, *listed)}


def _copy_others(old: Path, new: Path, replaced: set[Path]) -> None:
    def ours(inside: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(inside, name) in replaced]

    def keep(source: str, target: str) -> None:
        try:
            os.link(source, target)  # A log that is open goes on growing.
        except OSError:
            shutil.copy2(source, target)

    shutil.copytree(old, new, symlinks=True, ignore=ours, copy_function=keep, dirs_exist_ok=True)


def _fill(folder: Path, contents: Contents) -> None:
    for name, data in contents.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        with (folder / name).open("xb") as file:  # It must not take the place of the user's own.
            file.write(data)
    safetensors.torch.save_file(_apart(contents.state), folder / STATE)
    files = {name: _fingerprint(folder / name) for name in [*contents.files, STATE]}
    manifest = {"kind": KIND, "format": FORMAT, **contents.manifest, "files": files}
    (folder / MANIFEST).write_text(_json(manifest | {"checksum": _checksum(manifest)}))
    shutil.copymode(folder / MANIFEST, folder / STATE)  # safetensors ignores the umask.
    for path in [*(folder / name for name in (*files, MANIFEST)), folder / "source", folder]:
        _flush(path)


def _apart(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes only dense tensors that share no memory."""

    def is_alone(tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        is_new = storage.data_ptr() not in seen
        seen.add(storage.data_ptr())
        return is_new and tensor.is_contiguous() and tensor.nbytes == storage.nbytes()

    seen: set[int] = set()
    return {
        name: x.detach() if is_alone(x) else x.detach().clone(memory_format=torch.contiguous_format)
        for name, x in state.items()
    }


def _json(manifest: dict[str, Any]) -> str:
    """With a line for each item of each field."""

    def field(value: Any) -> str:
        if isinstance(value, list) and value:
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        if isinstance(value, dict) and value:
            return (
                "{\n  " + ",\n  ".join(json.dumps({k: v})[1:-1] for k, v in value.items()) + "\n }"
            )
        return json.dumps(value)

    return "{\n" + ",\n".join(f' "{key}": {field(x)}' for key, x in manifest.items()) + "\n}\n"


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _put_in_place(draft: Path, target: Path) -> None:
    if not target.exists():
        draft.rename(target)
    elif not _exchange(draft, target):
        # Between these renames the old step is whole, under a name that nothing cleans up.
        old = Path(f"{draft.parent}.old")
        target.rename(old)
        try:
            draft.rename(target)
        except BaseException:
            old.rename(target)
            raise
        old.rename(draft)
    _flush(target.parent)


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two folders in one step, where the system and the file system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(swap and swap(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0)
