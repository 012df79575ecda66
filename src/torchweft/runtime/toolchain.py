"""From C source to a loaded library, by way of the system's compiler and the disk cache."""

import ctypes
import errno
import importlib.util
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchweft.core.errors import ToolchainError
from torchweft.core.interrupts import PostponedInterrupts, allow_interrupt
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
POLL_SECONDS = 0.002
_USUAL_COMPILERS = ("cc", "gcc", "clang")
_NEARLY_FULL_BYTES = 1 << 20


def build_library(
    units: Sequence[str], shared_units: Sequence[str], include: Path, processor: Processor
) -> ctypes.CDLL:
    """Compile translation units into one library and load it. A cache hit starts no process.

    Units may include files from `include`. The object files of `shared_units` are cached on their
    own, so support code that many libraries link is compiled once.
    """
    compiler = find_compiler()
    flags = [
        *COMPILE_FLAGS,
        f"-DVECTOR_BITS={processor.vector_bits}",
        f"-DL1_BYTES={processor.l1_bytes}",
        f"-DL2_BYTES={processor.l2_bytes}",
    ]
    setting = digest(_identify(compiler), flags, digest_folder(include), processor)
    key = digest(setting, LINK_FLAGS, list(units), list(shared_units))
    with open_cache() as cache:
        library = cache.find(key)
        if library is None:
            command = [*compiler, *flags, f"-I{include.absolute()}"]
            shared = {digest(setting, unit): unit for unit in shared_units}
            with cache.scratch() as scratch:
                objects = _compile(command, units, shared, cache, scratch)
                link = [*compiler, *objects, *_link_flags(compiler), "-o", "library.so"]
                _run_all([link], scratch)
                library = cache.store(key, scratch / "library.so")
            if cache.is_due_a_trim(key):
                cache.trim()
    return _load(library)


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


def _compile(
    command: list[str], units: Sequence[str], shared: dict[str, str], cache: Cache, scratch: Path
) -> list[str]:
    """The object files of the units, and of the shared units, which come by cache key."""
    missing = {}
    for key, unit in shared.items():
        if cached := cache.find(key):
            shutil.copyfile(cached, scratch / f"{key}.o")  # The entry may be gone before the link.
        else:
            missing[key] = unit
    own = {f"unit{number}": unit for number, unit in enumerate(units)}
    sources = missing | own
    for name, text in sources.items():
        (scratch / f"{name}.c").write_text(text + "\n", encoding="utf-8")
    _run_all([[*command, "-c", f"{name}.c", "-o", f"{name}.o"] for name in sources], scratch)
    for key in missing:
        cache.store(key, shutil.copyfile(scratch / f"{key}.o", scratch / "entry.o"))
    return [f"{name}.o" for name in (*own, *shared)]


@PostponedInterrupts()
def _run_all(commands: list[list[str]], scratch: Path) -> None:
    """Run the commands, one per usable core. None outlives a failure or an interrupt."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    waiting = list(enumerate(commands))
    running: dict[subprocess.Popen[bytes], Path] = {}
    try:
        while waiting or running:
            while waiting and len(running) < cores:
                number, command = waiting.pop(0)
                log = scratch / f"{number}.log"
                running[_start(command, scratch, log)] = log
            time.sleep(POLL_SECONDS)
            allow_interrupt()
            for process in [process for process in running if process.poll() is not None]:
                message = running.pop(process).read_text(errors="replace")
                if process.returncode != 0:
                    if shutil.disk_usage(scratch).free < _NEARLY_FULL_BYTES:
                        # There may have been no room for the compiler to say so.
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    raise ToolchainError(
                        f"The C compiler failed with status {process.returncode}:\n{message}"
                    )
    finally:
        for process in running:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _start(command: list[str], scratch: Path, log: Path) -> subprocess.Popen[bytes]:
    # The group and the folders let us remove the driver's own children and temporary files too.
    folders = dict.fromkeys(("TMPDIR", "ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(scratch))
    with log.open("wb") as output:
        try:
            return subprocess.Popen(
                command,
                cwd=scratch,
                env=os.environ | folders,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        except OSError as error:
            raise ToolchainError(f"Cannot start the C compiler: {error}") from error
