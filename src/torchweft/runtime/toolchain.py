"""From C source to a loaded library, by way of the system's compiler and the disk cache."""

import ctypes
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from torchweft.core.errors import ToolchainError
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


def build_library(
    units: Sequence[str], shared_units: Sequence[str], include: Path, processor: Processor
) -> ctypes.CDLL:
    """Compile translation units into one library and load it. A cache hit starts no process.

    Units may include files from `include`. The object files of `shared_units` are cached on their
    own, so support code that many libraries link is compiled once.
    """
    compiler = _find_compiler()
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
                _run_all([[*compiler, *objects, *LINK_FLAGS, "-o", "library.so"]], scratch)
                library = cache.store(key, scratch / "library.so")
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise ToolchainError(f"Cannot load the compiled kernels: {error}") from error


def _find_compiler() -> list[str]:
    try:
        name, *arguments = shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise ToolchainError(f"Cannot read CC as a command: {error}") from error
    program = shutil.which(name)
    if program is None:
        raise ToolchainError(
            f"Weft needs a C compiler and cannot find {name!r}. Install GCC or Clang (Debian and "
            "Ubuntu: apt install gcc; Fedora: dnf install gcc; macOS: xcode-select --install), "
            "or set CC to the one you have."
        )
    return [os.path.abspath(program), *arguments]


def _identify(compiler: list[str]) -> str:
    """Changes when the compiler is upgraded, without the cost of asking it for its version."""
    program = Path(compiler[0]).resolve()
    status = program.stat()
    return digest(compiler, str(program), status.st_size, status.st_mtime_ns)


def _compile(
    command: list[str], units: Sequence[str], shared: dict[str, str], cache: Cache, scratch: Path
) -> list[str]:
    """The object files of the units, and of the shared units, which come by cache key."""
    cached = {key: cache.find(key) for key in shared}
    own = {f"unit{number}": unit for number, unit in enumerate(units)}
    sources = {key: unit for key, unit in shared.items() if cached[key] is None} | own
    for name, text in sources.items():
        (scratch / f"{name}.c").write_text(text + "\n", encoding="utf-8")
    _run_all([[*command, "-c", f"{name}.c", "-o", f"{name}.o"] for name in sources], scratch)
    stored = [cached[key] or cache.store(key, scratch / f"{key}.o") for key in shared]
    return [*(f"{name}.o" for name in own), *map(str, stored)]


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
            for process in [process for process in running if process.poll() is not None]:
                message = running.pop(process).read_text(errors="replace")
                if process.returncode != 0:
                    raise ToolchainError(
                        f"The C compiler failed with status {process.returncode}:\n{message}"
                    )
    finally:
        for process in running:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _start(command: list[str], scratch: Path, log: Path) -> subprocess.Popen[bytes]:
    # The group and TMPDIR let us remove the driver's own children and temporary files too.
    with log.open("wb") as output:
        try:
            return subprocess.Popen(
                command,
                cwd=scratch,
                env=os.environ | {"TMPDIR": str(scratch)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        except OSError as error:
            raise ToolchainError(f"Cannot start the C compiler: {error}") from error
