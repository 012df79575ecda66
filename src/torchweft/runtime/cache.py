"""The disk cache of machine code and of programs.

An entry is the file `<key>/<digest of key and contents>`. It appears by one rename and is checked
against its name before use, so processes need no lock and a damaged entry is only a miss. The
time of its folder says when it was last used.
"""

import contextlib
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchweft.core.errors import ToolchainError

DEFAULT_LIMIT_MEGABYTES = 512
# Another process may be about to load an entry that it has just found.
_IN_USE_SECONDS = 60
# No build takes this long, so its process was killed.
_ABANDONED_SECONDS = 3600
# How many entries a build measures, on average, to keep the cache within its limit.
_MEASURED_PER_BUILD = 32
_SCRATCH_PREFIX = "weft-building-"
_DIGEST = re.compile("[0-9a-f]{32}")


def digest(*parts: object) -> str:
    """A key for plain values: strings, bytes, numbers, and lists and dataclasses of them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def digest_folder(folder: Path) -> str:
    """A key for the names and contents of a folder's files, wherever the folder lies."""
    contents = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:  # A dead link.
                contents.append((path[len(str(folder)) :], hashlib.sha256(file.read()).digest()))
    return digest(sorted(contents))


@dataclass(frozen=True, order=True)
class Entry:
    last_used: float
    folder: Path
    bytes: int


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit_bytes: int

    def find(self, key: str) -> Path | None:
        with contextlib.suppress(OSError):  # A read-only cache still gives hits.
            os.utime(self.folder / key)
        with contextlib.suppress(FileNotFoundError):
            files = (self.folder / key).iterdir()
            return next((file for file in files if file.stem == _checksum(key, file)), None)
        return None

    def store(self, key: str, file: Path) -> Path:
        """Move a file from a scratch folder into the cache."""
        (self.folder / key).mkdir(mode=0o700, exist_ok=True)
        return file.replace(self.folder / key / (_checksum(key, file) + file.suffix))

    def write(self, key: str, data: bytes, suffix: str) -> Path:
        with self.scratch() as scratch:
            (file := scratch / f"entry{suffix}").write_bytes(data)
            entry = self.store(key, file)
        if self.is_due_a_trim(key):
            self.trim()
        return entry

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the cache's own file system, where a rename is atomic."""
        with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=self.folder) as folder:
            yield Path(folder)

    def entries(self) -> list[Entry]:
        """The least recently used first. Whatever else the folder holds is not ours."""
        found = []
        for folder in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # Another process has just removed it.
                status = folder.lstat()
                if _DIGEST.fullmatch(folder.name) and stat.S_ISDIR(status.st_mode):
                    files = list(folder.iterdir())
                    if all(_DIGEST.fullmatch(file.stem) for file in files):
                        size = sum(file.stat().st_size for file in files)
                        found.append(Entry(status.st_mtime, folder, size))
        return sorted(found)

    def is_due_a_trim(self, new_key: str) -> bool:
        """A trim measures every entry, so the more there are, the fewer builds are chosen."""
        return int(new_key, 16) % (len(os.listdir(self.folder)) // _MEASURED_PER_BUILD + 1) == 0

    def trim(self) -> None:
        entries, in_use_since = self.entries(), time.time() - _IN_USE_SECONDS
        excess = sum(entry.bytes for entry in entries) - self.limit_bytes
        for entry in entries:
            if excess > 0 and entry.last_used < in_use_since:
                excess -= entry.bytes
                _remove(entry.folder)
        self._remove_abandoned_builds()

    def clear(self) -> list[Entry]:
        """The entries that were removed."""
        entries = self.entries()
        for entry in entries:
            _remove(entry.folder)
        self._remove_abandoned_builds()
        return entries

    def _remove_abandoned_builds(self) -> None:
        for folder in self.folder.glob(f"{_SCRATCH_PREFIX}*"):
            with contextlib.suppress(FileNotFoundError):
                if folder.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    _remove(folder)


@contextlib.contextmanager
def open_cache() -> Iterator[Cache]:
    """The user's cache. A file error within the block becomes a ToolchainError."""
    chosen = os.environ.get("TORCHWEFT_CACHE_DIR")
    if not chosen:
        import platformdirs  # Only here, so that a bare checkout runs wherever PyTorch does.

        chosen = platformdirs.user_cache_dir("torchweft")
    root = Path(chosen).expanduser().absolute()
    # The root may be a folder that others use too, so only our part of it must be private.
    folder = root / "kernels"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError("other users can write to it")
        yield Cache(folder, _limit_bytes())
    except OSError as error:
        raise ToolchainError(
            f"Cannot use the kernel cache in {folder}: {error}. "
            "Set TORCHWEFT_CACHE_DIR to a folder of your own with room to write in."
        ) from error


def _limit_bytes() -> int:
    megabytes = os.environ.get("TORCHWEFT_CACHE_MB") or str(DEFAULT_LIMIT_MEGABYTES)
    if not megabytes.isdecimal():
        raise ToolchainError(f"TORCHWEFT_CACHE_MB must be a whole number, not {megabytes!r}")
    return int(megabytes) << 20


def _remove(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder)


def _checksum(key: str, file: Path) -> str:
    return hashlib.sha256(key.encode() + file.read_bytes()).hexdigest()[:32]
