"""The processor's description, the C compiler and the disk cache."""

import ctypes
import dataclasses
import errno
import multiprocessing
import os
import select
import shlex
import shutil
import signal
import stat
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from torchweft.__main__ import main
from torchweft.core.errors import ToolchainError
from torchweft.runtime.cache import Cache, digest
from torchweft.runtime.processor import Processor, host_processor
from torchweft.runtime.toolchain import build_library

PROCESSOR = Processor(vector_bits=256, l1_bytes=1000, l2_bytes=20000, identity="test")
SUPPORT = '#include "support.c"'


class Workshop:
    """A cache, an include folder and a compiler that counts its runs, all under awkward names."""

    def __init__(self, folder, monkeypatch):
        self.cache = folder / "mon caché"
        self.include = folder / "en têtes"
        self.compiler = folder / "le compilé"
        self.log = folder / "runs"
        self.include.mkdir()
        (self.include / "support.c").write_text("int support(void) { return 7; }")
        self.log.touch()
        self.set_compiler(f'echo "$@" >> {shlex.quote(str(self.log))}; exec cc "$@"')
        monkeypatch.setenv("TORCHWEFT_CACHE_DIR", str(self.cache))
        monkeypatch.setenv("CC", shlex.quote(str(self.compiler)))

    def set_compiler(self, script):
        self.compiler.write_text(f"#!/bin/sh\n{script}\n")
        self.compiler.chmod(0o700)

    def answer(self, expression, processor=PROCESSOR):
        unit = f"int support(void); int answer(void) {{ return {expression}; }}"
        return build_library([unit], [SUPPORT], self.include, processor).answer()

    def runs(self):
        return len(self.log.read_text().splitlines())

    def let_time_pass(self, seconds):
        for folder in (self.cache / "kernels").iterdir():
            then = folder.stat().st_mtime - seconds
            os.utime(folder, (then, then))

    def files(self, pattern="*"):
        return [path for path in self.cache.rglob(pattern) if path.is_file()]


@pytest.fixture
def shop(tmp_path, monkeypatch):
    return Workshop(tmp_path, monkeypatch)


@pytest.mark.parametrize("bits", [128, 256, 512])
def test_the_vector_width_can_be_overridden(monkeypatch, bits):
    detected = host_processor()
    monkeypatch.setenv("TORCHWEFT_VECTOR_BITS", str(bits))
    assert host_processor() == dataclasses.replace(detected, vector_bits=bits)
    assert 0 < detected.l1_bytes <= detected.l2_bytes


def test_a_bad_vector_width_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHWEFT_VECTOR_BITS", "384")
    with pytest.raises(ToolchainError, match=r"TORCHWEFT_VECTOR_BITS.*384"):
        host_processor()


def test_the_cache_sizes_can_be_overridden(monkeypatch):
    detected = host_processor()
    monkeypatch.setenv("TORCHWEFT_L1_KB", "48")
    monkeypatch.setenv("TORCHWEFT_L2_KB", "1280")
    assert host_processor() == dataclasses.replace(detected, l1_bytes=49152, l2_bytes=1310720)


@pytest.mark.parametrize("variable", ["TORCHWEFT_L1_KB", "TORCHWEFT_L2_KB"])
@pytest.mark.parametrize("size", ["0", "-256", "1M", "4096"])
def test_a_bad_cache_size_is_refused(monkeypatch, variable, size):
    monkeypatch.setenv(variable, size)
    with pytest.raises(ToolchainError, match=f"{variable}.*{size}"):
        host_processor()


def test_many_units_link_into_one_library(shop):
    units = [f"int part{n}(void) {{ return {n}; }}" for n in range(5)]
    library = build_library(units, [SUPPORT], shop.include, PROCESSOR)
    assert [library[f"part{n}"]() for n in range(5)] == list(range(5))
    assert library.support() == 7


def test_the_source_sees_the_processor(shop):
    assert shop.answer("VECTOR_BITS + L1_BYTES + L2_BYTES") == 21256


def test_a_hit_starts_no_process_and_support_code_compiles_once(shop):
    assert (shop.answer("support()"), shop.runs()) == (7, 3)
    assert (shop.answer("support()"), shop.runs()) == (7, 3)
    assert (shop.answer("support() + 1"), shop.runs()) == (8, 5)


def test_headers_processor_and_compiler_are_all_in_the_key(shop, monkeypatch):
    shop.answer("support()")
    (shop.include / "support.c").write_text("int support(void) { return 9; }")
    assert (shop.answer("support()"), shop.runs()) == (9, 6)
    shop.answer("support()", dataclasses.replace(PROCESSOR, identity="another"))
    assert shop.runs() == 9
    os.utime(shop.compiler, (0, 0))
    shop.answer("support()")
    assert shop.runs() == 12
    for value in (1, 2):
        monkeypatch.setenv("CC", f"cc -DVALUE={value}")
        assert shop.answer("VALUE") == value


@pytest.mark.parametrize(("entries", "least", "most"), [(31, 1000, 1000), (320, 60, 130)])
def test_a_fuller_cache_is_trimmed_by_fewer_builds(tmp_path, entries, least, most):
    for number in range(entries):
        (tmp_path / digest(number)).mkdir()
    cache = Cache(tmp_path, limit_bytes=0)
    assert least <= sum(cache.is_due_a_trim(digest("new", n)) for n in range(1000)) <= most


def test_a_library_calls_its_own_functions(shop):
    def build(value):
        units = [f"int inner(void) {{ return {value}; }}", "int outer(void) { return inner(); }"]
        return build_library([units[0], "int inner(void);" + units[1]], [], shop.include, PROCESSOR)

    ctypes.CDLL(build(1)._name, mode=ctypes.RTLD_GLOBAL)
    assert build(2).outer() == 2


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 3], lambda data: data[:-1] + b"?", lambda _: b""]
)
def test_a_damaged_entry_is_rebuilt(shop, damage):
    shop.answer("support()")
    for entry in shop.files():
        # A new file, because this process has the old one mapped.
        data = entry.read_bytes()
        entry.unlink()
        entry.write_bytes(damage(data))
    assert (shop.answer("support()"), shop.runs()) == (7, 6)
    assert (shop.answer("support()"), shop.runs()) == (7, 6)


def test_processes_can_fill_the_cache_at_once(shop):
    with ProcessPoolExecutor(4, multiprocessing.get_context("fork")) as pool:
        assert list(pool.map(shop.answer, ["support()"] * 4)) == [7] * 4
    runs = shop.runs()
    assert (shop.answer("support()"), shop.runs()) == (7, runs)
    assert {path.suffix for path in shop.files()} == {".o", ".so"}


def test_the_cache_is_private(shop):
    shop.answer("1")
    folders = [shop.cache, *(path for path in shop.cache.rglob("*") if path.is_dir())]
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in folders} == {0o700}
    (shop.cache / "kernels").chmod(0o777)
    with pytest.raises(ToolchainError, match="other users"):
        shop.answer("1")


def test_a_process_killed_in_a_build_leaves_no_entry_and_its_folder_is_swept(shop, tmp_path):
    once = shlex.quote(str(tmp_path / "once"))
    shop.set_compiler(
        f'case "$*" in *-shared*) mkdir {once} && echo half > library.so && kill -9 $PPID && exit;;'
        'esac; exec cc "$@"'
    )
    victim = multiprocessing.get_context("fork").Process(target=shop.answer, args=["support()"])
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    assert shop.answer("support()") == 7
    assert shop.files("library.so"), "a young folder may be that of a build in progress"
    shop.let_time_pass(24 * 3600)
    assert shop.answer("support() + 1") == 8
    assert not shop.files("library.so")


def failing_with(number):
    return mock.Mock(side_effect=OSError(number, os.strerror(number)))


def test_a_read_only_cache_gives_its_hits_and_explains_a_miss(shop):
    """Permissions would not stop root."""
    shop.answer("support()")
    refuse = failing_with(errno.EROFS)
    with mock.patch.multiple(os, mkdir=refuse, utime=refuse, replace=refuse):
        assert shop.answer("support()") == 7
        with pytest.raises(ToolchainError, match=r"mon caché.*Read-only.*TORCHWEFT_CACHE_DIR"):
            shop.answer("2")


@pytest.mark.parametrize("writer", ["Weft", "the compiler"])
def test_a_full_disk_is_named_and_leaves_nothing_behind(shop, writer):
    working = shop.compiler.read_text()
    if writer == "Weft":
        fault = mock.patch.object(Path, "write_text", failing_with(errno.ENOSPC))
    else:
        shop.set_compiler("exit 1")
        fault = mock.patch.object(shutil, "disk_usage", return_value=mock.Mock(free=0))
    with fault, pytest.raises(ToolchainError, match=r"No space left.*TORCHWEFT_CACHE_DIR"):
        shop.answer("support()")
    assert shop.files() == []
    shop.compiler.write_text(working)
    assert shop.answer("support()") == 7


def test_processors_that_share_a_cache_each_keep_their_own_code(shop):
    narrow = dataclasses.replace(PROCESSOR, vector_bits=128, identity="older")
    for _ in range(2):
        assert [shop.answer("VECTOR_BITS", each) for each in (PROCESSOR, narrow)] == [256, 128]
        assert shop.runs() == 6


def test_the_least_recently_used_entries_make_room(shop, monkeypatch):
    def build(n):
        unit = f"const char ballast[400000] = {{1}}; int answer(void) {{ return {n}; }}"
        shop.let_time_pass(100)
        assert build_library([unit], [], shop.include, PROCESSOR).answer() == n
        assert sum(file.stat().st_size for file in shop.files()) <= 1 << 20
        return shop.runs()

    monkeypatch.setenv("TORCHWEFT_CACHE_MB", "1")
    shop.answer("0")
    before = shop.runs()
    assert [build(n) - before for n in (1, 2, 1, 3, 1, 2)] == [2, 4, 4, 6, 6, 8]


def test_a_bad_limit_is_refused(shop, monkeypatch):
    monkeypatch.setenv("TORCHWEFT_CACHE_MB", "1G")
    with pytest.raises(ToolchainError, match=r"TORCHWEFT_CACHE_MB.*1G"):
        shop.answer("1")


def test_the_command_counts_and_clears_only_wefts_own_entries(shop, capsys):
    shop.answer("support()")
    hashed = "0123456789abcdef" * 2
    names = "notes.txt", "kernels/mine.c", f"kernels/mine/{hashed}.so", f"kernels/{hashed}/mine.c"
    others = [shop.cache / name for name in names]
    for file in others:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    (shop.cache / "kernels" / hashed[::-1]).symlink_to(others[2].parent)
    for action, words in [("info", "2 entries"), ("clear", "removed 2"), ("info", "0 entries")]:
        assert main(["cache", action]) == 0
        output = capsys.readouterr().out
        assert words in output and str(shop.cache) in output
    assert set(shop.files()) == set(others)
    assert (shop.answer("support()"), shop.runs()) == (7, 6)


def test_the_doctor_runs_the_compiler(shop, capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert all(words in output for words in ("le compilé", "-bit vectors", "matched eager"))
    assert "-shared" in shop.log.read_text() and shop.files() == []


def test_the_doctor_says_what_is_wrong_and_goes_on(shop, capsys):
    shop.set_compiler("echo out of order; exit 1")
    assert main(["doctor"]) == 1
    output, errors = capsys.readouterr()
    assert "threads" in output and "trial on cpu: FAILED" in errors and "out of order" in errors


def test_an_unusable_cache_names_the_setting(shop):
    shop.cache.write_text("a file, not a folder")
    with pytest.raises(ToolchainError, match="TORCHWEFT_CACHE_DIR"):
        shop.answer("1")


def test_a_missing_compiler_says_what_to_install(shop, monkeypatch):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(shop.include))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(ToolchainError, match=r"apt install gcc.*pip install ziglang"):
        shop.answer("1")


def test_no_other_compiler_takes_the_place_of_the_chosen_one(shop, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(ToolchainError, match="'no-such-cc', which CC names"):
        shop.answer("1")


def test_a_failed_compile_gives_the_message_and_leaves_no_library(shop):
    with pytest.raises(ToolchainError, match="no_such_name"):
        shop.answer("no_such_name")
    assert shop.files("*.so") == shop.files("*.c") == []


def test_an_interrupt_leaves_no_child_and_no_entry(shop, tmp_path):
    # The pipe reads as ended only once the compiler and its child have both gone.
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    shop.set_compiler(f"exec > {shlex.quote(str(pipe))}; sleep 60 & sleep 0.2; echo; wait")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    builder = threading.get_ident()

    def interrupt_once_started():
        select.select([reader], [], [], 30)
        os.read(reader, 1)
        signal.pthread_kill(builder, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt_once_started).start()
        with pytest.raises(KeyboardInterrupt):
            build_library([""], [], shop.include, PROCESSOR)
        assert select.select([reader], [], [], 20)[0] and os.read(reader, 1) == b""
    finally:
        signal.signal(signal.SIGINT, handler)
        os.close(reader)
    assert shop.files() == []
