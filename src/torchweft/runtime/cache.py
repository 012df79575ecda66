"""The disk cache of machine code.

An entry is the file `<key>/<digest of key and contents>`. It appears by one rename and is checked
against its name before use, so processes need no lock and a damaged entry is only a miss.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from torchweft.core.errors import ToolchainError


def digest(*parts: object) -> str:
    """A key for plain values: strings, bytes, numbers, and lists and dataclasses of them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def digest_folder(folder: Path) -> str:
    """A key for the names and contents of a folder's files, wherever the folder lies."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return digest([(str(path.relative_to(folder)), path.read_bytes()) for path in files])


@dataclass(frozen=True)
class Cache:
    folder: Path

    def find(self, key: str) -> Path | None:
        entries = (self.folder / key).glob("*")
        return next((entry for entry in entries if entry.stem == _checksum(key, entry)), None)

    def store(self, key: str, file: Path) -> Path:
        """Move a file from a scratch folder into the cache."""
        (self.folder / key).mkdir(mode=0o700, exist_ok=True)
        return file.replace(self.folder / key / (_checksum(key, file) + file.suffix))

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the cache's own file system, where a rename is atomic."""
        with tempfile.TemporaryDirectory(prefix="building-", dir=self.folder) as folder:
            yield Path(folder)


@contextlib.contextmanager
def open_cache() -> Iterator[Cache]:
    """The user's cache. A file error within the block becomes a ToolchainError."""
    chosen = os.environ.get("TORCHWEFT_CACHE_DIR")
    root = Path(chosen or platformdirs.user_cache_dir("torchweft")).expanduser().absolute()
    # The root may be a folder that others use too, so only our part of it must be private.
    folder = root / "kernels"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError("other users can write to it")
        yield Cache(folder)
    except OSError as error:
        raise ToolchainError(
            f"Cannot use the kernel cache in {folder}: {error}. "
            "Set TORCHWEFT_CACHE_DIR to a folder of your own that you can write to."
        ) from error


def _checksum(key: str, file: Path) -> str:
    return hashlib.sha256(key.encode() + file.read_bytes()).hexdigest()[:32]
