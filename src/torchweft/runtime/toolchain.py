"""From C source to a loaded library, by way of the system's compiler and the disk cache."""

import contextlib
import ctypes
import errno
import importlib.util
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from torchweft.core.errors import ToolchainError
from torchweft.core.jobs import Jobs
from torchweft.runtime.cache import Cache, digest, digest_folder, open_cache
from torchweft.runtime.processor import Processor

COMPILE_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native",
    "-fPIC",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-Wno-psabi",
)
# Our libraries all use the same names, so each must bind to its own. macOS does that unasked.
LINK_FLAGS = ("-shared", "-lm", *(() if sys.platform == "darwin" else ("-Wl,-Bsymbolic",)))
_USUAL_COMPILERS = ("cc", "gcc", "clang")
_NEARLY_FULL_BYTES = 1 << 20


class _Compiler:
    """Makes object files, each named by a digest of all that it is made from."""

    def __init__(self, include: Path, processor: Processor, cache: Cache, jobs: Jobs) -> None:
        self._program, self._cache, self._jobs = find_compiler(), cache, jobs
        flags = [
            *COMPILE_FLAGS,
            f"-DVECTOR_BITS={processor.vector_bits}",
            f"-DL1_BYTES={processor.l1_bytes}",
            f"-DL2_BYTES={processor.l2_bytes}",
        ]
        self._command = [*self._program, *flags, f"-I{include.absolute()}"]
        self.setting = digest(_identify(self._program), flags, digest_folder(include), processor)

    @property
    def _folder(self) -> Path:
        self._jobs.folder = self._jobs.folder or self._jobs.enter_context(self._cache.scratch())
        return self._jobs.folder

    def start(self, unit: str) -> str:
        if (key := digest(self.setting, unit)) not in self._jobs:
            (self._folder / f"{key}.c").write_text(unit + "\n", encoding="utf-8")
            self._add(key, [*self._command, "-c", f"{key}.c", "-o", f"{key}.o"])
        return key

    def find(self, unit: str) -> Path | None:
        return self._cache.find(digest(self.setting, unit))

    def library(self, key: str, units: Sequence[str], shared_units: Sequence[str]) -> Path:
        folder, missing = self._folder, []
        for unit in shared_units:
            name = digest(self.setting, unit)
            if name not in self._jobs and (cached := self.find(unit)):
                shutil.copyfile(cached, folder / f"{name}.o")  # It may be gone before the link.
            else:
                missing.append(self.start(unit))
        self._wait([*missing, *map(self.start, units)])
        for name in missing:
            self._cache.store(name, shutil.copyfile(folder / f"{name}.o", folder / "entry.o"))
        objects = (f"{digest(self.setting, unit)}.o" for unit in (*units, *shared_units))
        flags = _link_flags(self._program)
        self._add(key, [*self._program, *dict.fromkeys(objects), *flags, "-o", "library.so"])
        self._wait([key])
        return self._cache.store(key, folder / "library.so")

    def _add(self, name: str, command: list[str]) -> None:
        with _starting_the_compiler():
            self._jobs.add(name, command)

    def _wait(self, names: Sequence[str]) -> None:
        with _starting_the_compiler():
            failure = self._jobs.failure(names)
        if failure and shutil.disk_usage(self._folder).free < _NEARLY_FULL_BYTES:
            # There may have been no room for the compiler to say so.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if failure:
            raise ToolchainError("The C compiler failed with status {}:\n{}".format(*failure))


@contextlib.contextmanager
def _starting_the_compiler() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolchainError(f"Cannot start the C compiler: {error}") from error


def build_library(
    units: Sequence[str],
    shared_units: Sequence[str],
    include: Path,
    processor: Processor,
    jobs: Jobs | None = None,
) -> ctypes.CDLL:
    """Compile translation units into one library and load it. A cache hit starts no process.

    Units may include files from `include`. The object files of `shared_units` are cached on their
    own, so support code that many libraries link is compiled once.
    """
    with open_cache() as cache, Jobs() as own_jobs:
        compiler = _Compiler(include, processor, cache, jobs or own_jobs)
        key = digest(compiler.setting, LINK_FLAGS, list(units), list(shared_units))
        library = cache.find(key)
        if library is None:
            library = compiler.library(key, units, shared_units)
            if cache.is_due_a_trim(key):
                cache.trim()
    return _load(library)


def start_compiling(
    shared_units: Iterable[str], include: Path, processor: Processor, jobs: Jobs
) -> None:
    """Gives `build_library` with these jobs a head start, and leaves any error for it to report."""
    with contextlib.suppress(ToolchainError), open_cache() as cache:
        compiler = _Compiler(include, processor, cache, jobs)
        for unit in shared_units:
            if not compiler.find(unit):
                compiler.start(unit)


def find_library(key: str) -> ctypes.CDLL | None:
    """One that `build_library` left in the cache. Its key is the name of the folder that has it."""
    with open_cache() as cache:
        library = cache.find(key)
    return _load(library) if library else None


def _load(library: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise ToolchainError(f"Cannot load the compiled kernels: {error}") from error


def find_compiler() -> list[str]:
    """The command that CC names, or else the system's, or else that of the `toolchain` extra."""
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise ToolchainError(f"Cannot read CC as a command: {error}") from error
    for name, *arguments in [chosen] if chosen else _usual_compilers():
        if program := shutil.which(name):
            return [os.path.abspath(program), *arguments]
    missing = f"{chosen[0]!r}, which CC names" if chosen else "one"
    raise ToolchainError(
        f"Weft needs a C compiler and cannot find {missing}. Install GCC or Clang (Debian and "
        "Ubuntu: apt install gcc; Fedora: dnf install gcc; macOS: xcode-select --install), set CC "
        "to the one you have, or leave CC unset and pip install ziglang."
    )


def _usual_compilers() -> Iterator[list[str]]:
    yield from ([name] for name in _USUAL_COMPILERS)
    if (zig := importlib.util.find_spec("ziglang")) and zig.origin:
        yield [str(Path(zig.origin).with_name("zig")), "cc"]


def _link_flags(compiler: list[str]) -> list[str]:
    # Zig would spend half a minute on building libraries that this process has already loaded.
    is_zig = Path(compiler[0]).name == "zig" and sys.platform == "linux"
    return [*LINK_FLAGS, *(["-nostdlib"] if is_zig else [])]


def compiler_identity() -> str | None:
    """None if there is no compiler, which a program for a GPU can do without."""
    try:
        return _identify(find_compiler())
    except ToolchainError:
        return None


def _identify(compiler: list[str]) -> str:
    """Changes when the compiler is upgraded, without the cost of asking it for its version."""
    program = Path(compiler[0]).resolve()
    status = program.stat()
    return digest(compiler, str(program), status.st_size, status.st_mtime_ns)
