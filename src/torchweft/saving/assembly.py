"""Puts a saved step together: its table of entries, and the C that each stage of a call runs.

A stage is native code, and then at most one call to PyTorch.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchweft.core import symbolic
from torchweft.core.descriptors import Descriptor, Input, Output
from torchweft.core.errors import Unsavable
from torchweft.core.graph import is_plain
from torchweft.saving import formulas
from torchweft.saving.c_text import C_TYPES, c_string, sizes
from torchweft.saving.codec import Reference
from torchweft.saving.entries import ARENA, SEED, Entry, Role, Table, Window
from torchweft.saving.formulas import Number

_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass
class Stage:
    statements: list[str] = field(default_factory=list)
    allocates: list[int] = field(default_factory=list)
    call: dict[str, Any] | None = None
    frees: list[int] = field(default_factory=list)


class Assembly:
    def __init__(self) -> None:
        self.entries = Table()
        self.state: dict[int, Tensor] = {}
        self.descriptors: dict[int, Descriptor] = {}
        self.check: list[str] = []
        self.stages = [Stage()]
        self.segments: list[Any] = []
        self.symbols: dict[str, Number] = {}
        self.computed: set[int] = set()
        """The entries that kernels write and that PyTorch never sees."""
        self.values = _Watched()
        """Those of the symbols in a call at the sizes to be saved."""
        self._statements, self._names = self.check, {"__metadata__"}
        self._last_copies: list[tuple[Window, Window]] = []
        self._first_copies: list[tuple[Window, Window]] = []
        self.entries.add(Entry.dense(Role.SCRATCH, torch.uint8, [0]))
        self.entries.add(Entry.dense(Role.SCRATCH, torch.int64))
        self.keep("torch.generator", torch.get_rng_state())
        self.symbols[symbolic.SEED.name] = self.read(SEED)

    def keep(self, name: str, value: Tensor | float, descriptor: Descriptor | None = None) -> int:
        """Adds to the state. A name that is taken gets a number."""
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=_NUMBER_TYPES[type(value)], device="cpu")
        require_plain(value, name)
        names = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(2)))
        name = next(name for name in names if name not in self._names)
        self._names.add(name)
        entry = self.entries.add(
            Entry(Role.STATE, value.dtype, (*value.shape,), value.stride(), name)
        )
        self.state[entry] = value
        if descriptor:
            self.descriptors[entry] = descriptor
        return entry

    def tensor_argument(self, path: str, like: Tensor, is_written: bool) -> tuple[Reference, int]:
        """Also gives the entry that has the layout which the kernels expect."""
        given = self._argument(path, like.dtype, like.shape)
        reference = Reference("written" if is_written else "tensor", given)
        wanted = Window(given, (*like.shape,), like.stride())
        if wanted.is_dense:
            return reference, given
        inner = self.allocate(Entry(Role.TEMPORARY, like.dtype, wanted.shape, wanted.strides))
        outside, inside = self.entries.whole(given), self.entries.whole(inner)
        self._first_copies.append((inside, outside))
        self._last_copies += [(outside, inside)] if is_written else []
        return reference, inner

    def number_argument(self, path: str, kind: type) -> Reference:
        return Reference("number", self._argument(path, _NUMBER_TYPES[kind], ()))

    def _argument(self, path: str, dtype: torch.dtype, shape: Sequence[int]) -> int:
        entry = self.entries.add(Entry.dense(Role.ARGUMENT, dtype, shape, path))
        self.descriptors[entry] = Input(path)
        return entry

    def read(self, entry: int) -> Number:
        """The first element."""
        dtype = self.entries[entry].dtype
        if dtype not in C_TYPES:
            raise Unsavable(f"it reads a {dtype} as a Python number")
        text = f"AT({C_TYPES[dtype]}, {entry})"
        if dtype in (torch.float16, torch.bfloat16):
            return Number(f"widen_{str(dtype).removeprefix('torch.')}({text})", float)
        if dtype.is_floating_point:
            return Number(f"((double){text})", float)
        return Number(f"((int64_t){text})", int)

    def number(self, expr: Any) -> Number:
        return formulas.translate(expr, self.symbols)

    def cell(self, kind: type) -> int:
        return self.entries.add(Entry.dense(Role.SCRATCH, _NUMBER_TYPES[kind]))

    def store(self, number: Number, entry: int | None = None) -> int:
        """Evaluates the number now, into a new entry unless one is given."""
        entry = self.cell(number.kind) if entry is None else entry
        self.run(f"AT({C_TYPES[self.entries[entry].dtype]}, {entry}) = {number}")
        return entry

    def define(self, symbol: str, number: Number) -> None:
        """The symbol keeps this value for the rest of the call, whatever the kernels write."""
        self.symbols[symbol] = self.read(self.store(number))

    def require(self, condition: Number | str, complaint: str) -> None:
        """It goes into the check, so it may rest only on what is known before the first stage."""
        self.check.append(f"REQUIRE({condition}, {c_string(complaint)})")

    def run(self, statement: str) -> None:
        self._statements.append(statement)

    def start_stages(self) -> None:
        """Until now, statements went into the check."""
        self._statements = self.stages[0].statements
        self._copy(self._first_copies)

    def call(self, call: dict[str, Any]) -> None:
        self.stages[-1].call = call
        self.stages.append(Stage())
        self._statements = self.stages[-1].statements

    def reserve_arena(self, size: int) -> None:
        size = max(size, self.entries[ARENA].bytes)
        self.entries[ARENA] = Entry.dense(Role.SCRATCH, torch.uint8, [size])

    def allocate(self, entry: Entry) -> int:
        self.stages[-1].allocates.append(self.entries.add(entry))
        return len(self.entries) - 1

    def snapshot(self, window: Window) -> Window:
        """A dense copy, which writes to the state leave alone."""
        dtype = self.entries[window.entry].dtype
        copy = self.entries.whole(self.allocate(Entry.dense(Role.TEMPORARY, dtype, window.shape)))
        self._copy([(copy, window)])
        return copy

    def tensor_result(self, path: str, window: Window) -> Reference:
        entry = self.entries[window.entry]
        is_whole = window.is_dense and entry.bytes == _dense_bytes(entry.dtype, window.shape)
        if not (window.entry in self.computed and is_whole and entry.role is Role.TEMPORARY):
            window = self.snapshot(window)
        self.entries[window.entry] = Entry.dense(Role.RESULT, entry.dtype, window.shape, path)
        self.descriptors[window.entry] = Output(path)
        return Reference("tensor", window.entry)

    def number_result(self, path: str, number: Number) -> Reference:
        entry = self.allocate(Entry.dense(Role.RESULT, _NUMBER_TYPES[number.kind], (), path))
        self.descriptors[self.store(number, entry)] = Output(path)
        return Reference("number", entry)

    def finish(self, carried: Mapping[int, Window], counted: Mapping[int, Number]) -> None:
        """They have the values that tensors and numbers of the state take for the next call."""
        sources = {
            n: w if w.entry in self.computed else self.snapshot(w) for n, w in carried.items()
        }
        numbers = {entry: self.read(self.store(number)) for entry, number in counted.items()}
        self.run("if (trouble) break")
        for entry, number in numbers.items():
            self.store(number, entry)
        self._copy((self.entries.whole(entry), source) for entry, source in sources.items())
        self._copy(self._last_copies)

    def _copy(self, pairs: Iterable[tuple[Window, Window]]) -> None:
        for target, source in pairs:
            if 0 in target.shape:
                continue
            width = self.entries[target.entry].dtype.itemsize
            ends = [f"(char *)entries[{w.entry}] + {w.offset * width}" for w in (target, source)]
            strides = [sizes(w.strides, width) for w in (target, source)]
            parts = [*ends, width, len(target.shape), sizes(target.shape), *strides]
            self.run(f"copy({', '.join(map(str, parts))})")


class _Watched(dict[str, Any]):
    """Notes which symbols sizes were computed from: a saved step must hold those still."""

    def __init__(self) -> None:
        super().__init__()
        self.read: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        self.read[name] = value = super().__getitem__(name)
        return value


def _dense_bytes(dtype: torch.dtype, shape: Sequence[int]) -> int:
    return Entry.dense(Role.RESULT, dtype, shape).bytes


def require_plain(tensor: Tensor, name: str) -> None:
    if tensor.device.type != "cpu":
        raise Unsavable(
            f"`{name}` is on {tensor.device}, and only a step on the CPU can be saved. "
            "Save the `state_dict` of the model and of the optimizer instead"
        )
    if not is_plain(tensor) or tensor.is_conj():
        raise Unsavable(f"`{name}` is not a plain, dense tensor")
