"""The processor's description, the C compiler and the disk cache."""

import ctypes
import dataclasses
import multiprocessing
import os
import select
import shlex
import signal
import stat
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest

from torchweft.core.errors import ToolchainError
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


def test_an_unusable_cache_names_the_setting(shop):
    shop.cache.write_text("a file, not a folder")
    with pytest.raises(ToolchainError, match="TORCHWEFT_CACHE_DIR"):
        shop.answer("1")


def test_a_missing_compiler_says_what_to_install(shop, monkeypatch):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(shop.include))
    with pytest.raises(ToolchainError, match="apt install gcc"):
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
