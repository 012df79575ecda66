"""Turns one program of a step, and the Python state around it, into a step that stands alone.

Each tensor and each varying number of that state becomes an entry of the saved step. Where the live
step assigns to Python state, the saved one overwrites the entry, so the state must keep its form.
"""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from torchweft.capture.snapshot.state import ATOMS, is_same
from torchweft.capture.standalone.outline import Outline
from torchweft.capture.step import forms, names, trees
from torchweft.core.errors import Unsavable
from torchweft.core.symbolic import Values
from torchweft.saving import formulas
from torchweft.saving.assembly import Assembly
from torchweft.saving.codec import Reference
from torchweft.saving.entries import Window
from torchweft.saving.folder import Contents
from torchweft.saving.package import Interface, package
from torchweft.saving.program import ProgramWriter

_ONLY_LIVE = "Only the live step can compile itself anew"


def contents_of(
    outline: Outline,
    owners: Sequence[Any],
    structure: trees.Structure,
    leaves: Sequence[Any],
    inputs: Sequence[Tensor],
    values: Values,
) -> Contents:
    """`inputs` and `values` are what the program would take in a call with these arguments."""
    saver = _Saver(outline, values)
    count = sum(isinstance(leaf, Tensor) for leaf in leaves)
    weights = saver.keep_tensors(owners, inputs[count:])
    groups = saver.keep_numbers()
    saved_leaves, argument_entries = saver.take_arguments(structure, leaves)
    entries = argument_entries + [saver.entries[id(tensor)] for tensor in inputs[count:]]
    result = saver.run(entries)
    arguments = forms.plain_tree(structure, iter(saved_leaves))
    interface = Interface(arguments, saved_leaves, result, weights, groups, outline.draws)
    return package(saver.assembly, outline.executable, interface)


class _Saver:
    def __init__(self, outline: Outline, values: Values) -> None:
        self.assembly, self._outline, self._values = Assembly(values), outline, values
        self.entries: dict[int, int] = {}
        """By the `id` of a tensor."""
        self._numbers: dict[Any, int] = {}
        """The entry of each varying number, by the identity of its place."""
        self._sources: dict[str, tuple[int, str]] = {}
        """The entry and the path that a symbol comes from."""
        self._rising: list[sympy.Symbol] = []
        """The counters that each call adds to."""

    def keep_tensors(self, owners: Sequence[Any], state: Sequence[Tensor]) -> dict[str, int]:
        """Gives the entry of each weight."""
        outline, entries = self._outline, self.entries
        modules = [owner for owner in owners if isinstance(owner, nn.Module)] or outline.modules
        weights = list(names.weights(names.outermost(modules)))
        for name, tensor, descriptor in weights:
            if id(tensor) not in entries:
                entries[id(tensor)] = self.assembly.keep(name, tensor, descriptor)
        known = {key: self.assembly.entries[entry].name for key, entry in entries.items()}
        listed = [owner for owner in owners if isinstance(owner, Tensor)]
        known = {id(tensor): f"tensors.{n}" for n, tensor in enumerate(listed)} | known
        known = dict(zip(map(id, state), outline.paths, strict=True)) | known
        known |= names.optimizer_state(outline.optimizers, known)
        for tensor in state:
            if id(tensor) not in entries:
                entries[id(tensor)] = self.assembly.keep(known[id(tensor)], tensor)
        return {name: entries[id(tensor)] for name, tensor, _ in weights}

    def keep_numbers(self) -> list[dict[str, Any]]:
        """Gives the optimizers' groups, with a reference for each setting that may change."""
        assembly = self.assembly
        groups = [group for o in self._outline.optimizers for group in o.param_groups]
        places = {id(group): n for n, group in enumerate(groups)}
        for slot, symbols in self._outline.symbols.items():
            group = places.get(id(slot.holder))
            name = slot.path if group is None else f"param_groups.{group}.{slot.key}"
            is_tuple = type(slot.read()) is tuple
            for n, symbol in enumerate(symbols):
                value = self._values[symbol.name]
                entry = assembly.keep(f"{name}.{n}" if is_tuple else name, value)
                self._numbers[(slot.identity, n) if is_tuple else slot.identity] = entry
                self._bind(symbol.name, entry, slot.path)

        def setting(identity: Any, value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(setting((identity, n), item) for n, item in enumerate(value))
            entry = self._numbers.get(identity, self.entries.get(id(value)))
            if entry is not None and (not isinstance(value, Tensor) or value.numel() == 1):
                return Reference("number", entry)
            return value if isinstance(value, ATOMS) else None

        return [
            {k: setting((id(g), k), x) for k, x in g.items() if k not in ("params", "param_names")}
            for g in groups
        ]

    def _bind(self, symbol: str, entry: int, path: str) -> None:
        self.assembly.define(symbol, self.assembly.read(entry))
        self._sources[symbol] = entry, path

    def take_arguments(
        self, structure: trees.Structure, leaves: Sequence[Any]
    ) -> tuple[list[Any], list[int]]:
        """Gives the leaves as the manifest has them, and the entry of each tensor among them."""
        assembly, outline = self.assembly, self._outline
        assert structure is not None
        paths = [*forms.paths(structure[2][0], "args"), *forms.paths(structure[2][1], "kwargs")]
        saved: list[Any] = []
        entries: list[int] = []
        for path, leaf, symbols in zip(paths, leaves, outline.argument_symbols, strict=True):
            if isinstance(leaf, Tensor):
                if leaf.requires_grad:
                    raise Unsavable(f"{path} requires a gradient. Set that inside the step")
                reference, entry = assembly.tensor_argument(
                    path, leaf, len(entries) in outline.written
                )
                saved.append(reference)
                entries.append(entry)
                for symbol, size in zip(symbols, (*leaf.shape, *leaf.stride()), strict=True):
                    if isinstance(symbol, sympy.Symbol):
                        assembly.symbols[symbol.name] = formulas.constant(size)
            elif isinstance(symbol := symbols[0], sympy.Symbol):
                saved.append(assembly.number_argument(path, int if symbol.is_integer else float))
                self._bind(symbol.name, saved[-1].content, path)
            else:
                is_atom = isinstance(leaf, ATOMS)
                saved.append(leaf if is_atom else Reference("object", type(leaf).__name__))
        return saved, entries

    def run(self, inputs: list[int]) -> Any:
        """Gives the tree of the result."""
        assembly, outline = self.assembly, self._outline
        self._check(inputs)
        assembly.start_stages()
        outputs = ProgramWriter(assembly, outline.executable, inputs).outputs
        for name, position in outline.late_items.items():
            assembly.define(name, assembly.read(assembly.snapshot(outputs[position]).entry))
        self._define(outline.scalars.late)
        handed = iter(self._handed([*map(assembly.entries.whole, inputs)], outputs))
        carried, counted = self._assignments(handed)
        carried |= {inputs[n]: next(handed) for n in outline.rebound}
        written = {inputs[n] for n in outline.written}
        self._check_carried(carried, written)
        self._check_apart(written)
        paths = forms.paths(outline.result_structure, "")
        results = [self._result(*pair) for pair in zip(paths, handed, strict=True)]
        assembly.finish(carried, counted)
        self._hold_sizes_still({*counted, *carried, *written})
        self._warn_of_branches(counted)
        return forms.plain_tree(outline.result_structure, iter(results))

    def _check(self, inputs: list[int]) -> None:
        assembly, outline = self.assembly, self._outline
        for name, positions in outline.items:
            first, *others = (inputs[n] for n in positions)
            self._bind(name, first, assembly.entries[first].name)
            for other in others:
                pair = " and ".join(assembly.entries[n].name for n in (first, other))
                assembly.require(
                    f"{assembly.read(other)} == {assembly.read(first)}", f"{pair} differ"
                )
        self._define(outline.scalars.derived)
        for fact, subject in outline.scalars.conditions():
            complaint = f"{subject} left the range in which it takes the branch that was saved"
            assembly.require(assembly.number(fact), f"{complaint}. {_ONLY_LIVE}")

    def _define(self, definitions: Sequence[Any]) -> None:
        for name, function, exprs in definitions:
            is_rounding = isinstance(function, functools.partial)
            called = (
                str(function.args[0]).removeprefix("torch.") if is_rounding else function.__name__
            )
            self.assembly.define(name, formulas.call(called, [*map(self.assembly.number, exprs)]))

    def _handed(self, inputs: list[Window], outputs: list[Window]) -> list[Any]:
        """A window for each tensor, found by taking it from tensors that have no data."""
        outline, values, table = self._outline, self.assembly.values, self.assembly.entries
        owners: dict[Any, int] = {}

        def hollow(window: Window) -> Tensor:
            entry = table[window.entry]
            memory = torch.empty(
                entry.bytes // entry.dtype.itemsize, dtype=entry.dtype, device="meta"
            )
            owners[memory.untyped_storage()] = window.entry
            return memory.as_strided(window.shape, window.strides, window.offset)

        def window(x: Tensor) -> Window:
            return Window(
                owners[x.untyped_storage()], (*x.shape,), x.stride(), int(x.storage_offset())
            )

        given, computed = [*map(hollow, inputs)], [*map(hollow, outputs)]
        try:
            results = [take(given, computed, values) for take in outline.parts]
            return [
                outline.numbers[n] if n in outline.numbers else window(take(given, results, values))
                for n, take in enumerate(outline.takes)
            ]
        except NameError:
            raise Unsavable("it gives a slice whose bounds depend on a tensor's values") from None

    def _assignments(self, handed: Iterator[Any]) -> tuple[dict[int, Window], dict[int, Any]]:
        """The next value of the tensors, and of the numbers, that the step replaces."""
        final: dict[Any, tuple[str, Any, Any]] = {}
        for slot, structure in self._outline.assigned:
            held: list[Any] = []
            if trees.flatten(slot.read(), held) != structure:
                raise _unsteady(slot.path)
            for identity, old in zip(forms.identities(structure, slot.identity), held, strict=True):
                final[identity] = slot.path, old, next(handed)
        holders = defaultdict(list)
        for slot in self._outline.slots:
            holders[id(slot.read())].append(slot.identity)
        carried, counted = {}, {}
        for identity, (path, old, new) in final.items():
            if isinstance(old, Tensor) and isinstance(new, Window):
                if (entry := self.entries.get(id(old))) is None:
                    continue  # Such as a gradient: the step never reads it.
                is_shared = any(h not in final or final[h][2] != new for h in holders[id(old)])
                if is_shared or id(old) in self._outline.in_tuples:
                    raise _unsteady(path)
                carried[entry] = new
            elif identity in self._numbers and isinstance(new, int | float | sympy.Basic):
                entry, number = self._numbers[identity], self.assembly.number(new)
                if number.kind is float and self.assembly.read(entry).kind is int:
                    raise _unsteady(path)
                counted[entry] = number
                self._rising += [
                    symbol
                    for symbol in getattr(new, "free_symbols", ())
                    if self._sources.get(symbol.name, [None])[0] == entry
                    and symbol.is_integer
                    and (new - symbol).is_positive
                ]
            elif not is_same(old, new):
                raise _unsteady(path)
        return carried, counted

    def _check_carried(self, carried: Mapping[int, Window], written: set[int]) -> None:
        table = self.assembly.entries
        # Live, these would go on to share memory and see each other's writes. Copies would not.
        sources = [new.entry for entry, new in carried.items() if new.entry != entry]
        staying = {n for n in sources if n in self.assembly.state and n not in carried}
        if staying or len(set(sources)) < len(sources):
            for entry in written & {*carried, *staying}:
                raise Unsavable(f"it writes to `{table[entry].name}`, which may share its memory")
        for entry, new in carried.items():
            old = table[entry]
            is_alike = (old.shape, old.dtype) == (new.shape, table[new.entry].dtype)
            if not is_alike or table.whole(entry).may_overlap:
                raise _unsteady(old.name)

    def _check_apart(self, written: set[int]) -> None:
        """The program has checked its own inputs, but not the weights that it leaves alone."""
        table, state = self.assembly.entries, self.assembly.state
        reaching: list[tuple[int, int]] = []
        for start, n in sorted((x.data_ptr(), n) for n, x in state.items() if x.numel()):
            reaching = [(end, m) for end, m in reaching if end > start]
            for _, m in reaching:
                if n in written or m in written:
                    raise Unsavable(f"`{table[n].name}` shares memory with `{table[m].name}`")
            reaching.append((start + table[n].bytes, n))

    def _result(self, path: str, value: Any) -> Any:
        if isinstance(value, Window):
            return self.assembly.tensor_result(path, value)
        if isinstance(value, sympy.Basic):
            return self.assembly.number_result(path, self.assembly.number(value))
        return value

    def _warn_of_branches(self, counted: Mapping[int, Any]) -> None:
        facts = (fact for fact, _ in self._outline.scalars.conditions() if not self._lasts(fact))
        tested = {symbol.name for fact in facts for symbol in getattr(fact, "free_symbols", ())}
        for name, (entry, path) in self._sources.items():
            if name in tested and entry in counted and counted[entry].kind is int:
                warnings.warn(
                    f"The step branches on `{path}`, which it changes. The saved step has only the "
                    "branch of the next call, and raises when it comes to another",
                    stacklevel=6,
                )

    def _lasts(self, fact: Any) -> bool:
        """Whether it holds however far the counters rise, as a schedule's `count != 1` does."""
        later = {
            counter: self._values[counter.name] + sympy.Dummy(integer=True, nonnegative=True)
            for counter in self._rising
        }
        return sympy.sympify(fact).xreplace(later) is sympy.true

    def _hold_sizes_still(self, changed: set[int]) -> None:
        assembly = self.assembly
        for name, value in assembly.values.read.items():
            entry, path = self._sources.get(name, (None, "a number"))
            if entry in changed:
                raise Unsavable(
                    f"a size or a position in a tensor follows `{path}`, which the step changes. "
                    "Index with a tensor instead"
                )
            assembly.require(
                f"{assembly.symbols[name]} == {formulas.constant(value)}",
                f"a size or a position in a tensor follows {path}, which must stay {value}",
            )


def _unsteady(path: str) -> Unsavable:
    return Unsavable(
        f"the next call would leave `{path}` unlike it is now, and only the live step can follow "
        "that. If it settles after a call, call the step again and save straight away"
    )
