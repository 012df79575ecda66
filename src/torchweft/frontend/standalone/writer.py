"""Turns a dry run and its program into a step that stands alone.

Each tensor and each varying number of the Python state becomes an entry of the saved step. Where
the live step assigns to that state, the saved one overwrites the entry, so it must keep its form.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchweft.core.errors import Unsavable
from torchweft.frontend.snapshot import trees
from torchweft.frontend.snapshot.state import ATOMS, is_same
from torchweft.frontend.standalone import forms, names
from torchweft.frontend.standalone.dry_run import DryRun, unsteady
from torchweft.frontend.standalone.host import Host
from torchweft.frontend.standalone.last_call import is_number
from torchweft.frontend.standalone.numbers import StandIn
from torchweft.frontend.standalone.program import SavedProgram
from torchweft.saving.assembly import Assembly
from torchweft.saving.codec import Reference
from torchweft.saving.entries import Entry, Role, Window
from torchweft.saving.folder import Contents
from torchweft.saving.package import Interface, package
from torchweft.saving.program import ProgramWriter


class Writer:
    def __init__(self, run: DryRun) -> None:
        self._run, self._slots = run, run.session.tape.slots
        self._assembly = Assembly()
        self._host = Host(self._assembly, run.arithmetic)
        self._entries: dict[int, int] = {}
        """By the `id` of a tensor that is not a result of the tape."""
        self._changes = [*self._assignments()]
        read = [tensor for _, tensor in run.session.reads]
        handed = [*run.results, *(new for _, _, new in self._changes), *read]
        self._handed = [x for x in handed if isinstance(x, Tensor)]
        self.live = {self._slots.by_id[id(x)] for x in self._handed if self._slots.is_result(x)}
        """The results of the tape that the saved step needs."""

    def _assignments(self) -> Iterator[tuple[str, Any, Any]]:
        """The path, the old value and the new one of each leaf that the step replaces."""
        run = self._run
        for slot, value in run.assignments.items():
            old, new = list[Any](), list[Any]()
            if trees.flatten(run.stand_ins.get(slot, slot.value), old) != trees.flatten(value, new):
                raise unsteady(slot.path)
            yield from ((slot.path, *pair) for pair in zip(old, new, strict=True))

    def contents(self, program: SavedProgram) -> Contents:
        run, assembly, host = self._run, self._assembly, self._host
        assembly.values.update(program.values)
        written = {id(self._slots.at(n)) for n in run.session.tape.written}
        leaves = self._take_arguments(written)
        weights, groups = self._keep_tensors(), self._keep_numbers()
        for number, tensor in run.session.reads:
            if not number.is_late:
                host.bind(number, self._entries[id(tensor)])
        host.compute(is_late=False)
        host.prepare(program, lambda slot: self._entries[id(self._slots.at(slot))])

        assembly.start_stages()
        self._make_literals()
        inputs = [self._entries[id(tensor)] for tensor in run.inputs]
        inputs += (assembly.keep("constant", tensor) for tensor in program.function.joint.constants)
        outputs = ProgramWriter(assembly, program.executable, inputs).outputs
        self._windows = self._take_outputs(program, inputs, outputs)
        for number, tensor in run.session.reads:
            if number.is_late:
                host.bind(number, assembly.snapshot(self._window(tensor)).entry)
        host.compute(is_late=True)

        carried, counted = self._next_state()
        overwritten = {inputs[n] for n in program.function.joint.overwritten}
        self._check_carried(carried, overwritten)
        self._check_apart(overwritten)
        paths = forms.paths(run.structure, "")
        results = [self._result(*pair) for pair in zip(paths, run.results, strict=True)]
        assembly.finish(carried, {entry: host.number(new) for entry, new in counted.items()})
        host.check(program, counted, {*counted, *carried, *overwritten})
        draws = program.function.joint.draws or any(x.outcome.draws for x in run.entries)
        arguments = forms.plain_tree(run.subject.structure, iter(leaves))
        result = forms.plain_tree(run.structure, iter(results))
        interface = Interface(arguments, leaves, result, weights, groups, draws)
        return package(assembly, program.executable, interface)

    def _take_arguments(self, written: set[int]) -> list[Any]:
        """Gives the leaves as the manifest has them."""
        assembly, saved = self._assembly, list[Any]()
        for path, leaf in zip(self._run.subject.paths, self._run.leaves, strict=True):
            if isinstance(leaf, Tensor):
                reference, entry = assembly.tensor_argument(path, leaf, id(leaf) in written)
                self._entries[id(leaf)] = entry
                self._host.arguments.add(entry)
            elif isinstance(leaf, StandIn):
                reference = assembly.number_argument(path, type(leaf.value))
                self._host.bind(leaf, reference.content)
                self._host.arguments.add(reference.content)
            else:
                is_atom = isinstance(leaf, ATOMS)
                reference = leaf if is_atom else Reference("object", type(leaf).__name__)
            saved.append(reference)
        return saved

    def _keep_tensors(self) -> dict[str, int]:
        """Gives the entry of each weight."""
        run, entries, assembly = self._run, self._entries, self._assembly
        owners, snapshot = run.subject.owners, run.subject.snapshot
        modules = [owner for owner in owners if isinstance(owner, nn.Module)] or snapshot.modules()
        weights = list(names.weights(names.outermost(modules)))
        for name, tensor, descriptor in weights:
            if id(tensor) not in entries:
                entries[id(tensor)] = assembly.keep(name, tensor, descriptor)
        listed = [owner for owner in owners if isinstance(owner, Tensor)]
        known = {key: path for key, (_, path) in snapshot.tensors.items()}
        known |= {id(tensor): f"tensors.{n}" for n, tensor in enumerate(listed)}
        known |= {key: assembly.entries[entry].name for key, entry in entries.items()}
        known |= names.optimizer_state(snapshot.optimizers, known)
        for tensor in (*run.inputs, *self._handed):
            is_made = self._slots.is_result(tensor) or id(tensor) in run.session.literals
            if not is_made and id(tensor) not in entries:
                entries[id(tensor)] = assembly.keep(known.get(id(tensor), "constant"), tensor)
        return {name: entries[id(tensor)] for name, tensor, _ in weights}

    def _keep_numbers(self) -> list[dict[str, Any]]:
        """Gives the optimizers' groups, with a reference for each setting that may change."""
        run, host = self._run, self._host
        groups = {id(group): (n, dict(group)) for n, group in enumerate(run.groups)}
        for slot, value in run.stand_ins.items():
            name = slot.path
            if id(slot.holder) in groups:
                place, settings = groups[id(slot.holder)]
                name, settings[slot.key] = f"param_groups.{place}.{slot.key}", value
            structure = trees.flatten(value, leaves := list[Any]())
            for n, leaf in enumerate(leaves):
                if isinstance(leaf, StandIn):
                    own = name if structure is None else f"{name}.{n}"
                    host.bind(leaf, self._assembly.keep(own, leaf.value))

        def setting(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(map(setting, value))
            if isinstance(value, StandIn):
                return Reference("number", host.sources[value.name])
            if id(value) in self._entries and value.numel() == 1:
                return Reference("number", self._entries[id(value)])
            return value if isinstance(value, ATOMS) else None

        return [
            {k: setting(x) for k, x in settings.items() if k not in ("params", "param_names")}
            for _, settings in groups.values()
        ]

    def _make_literals(self) -> None:
        """Each call makes them anew, as it may write to them."""
        assembly = self._assembly
        for key, (_, value, number) in self._run.session.literals.items():
            if number is None:
                constant = assembly.entries.whole(assembly.keep("constant", value))
                self._entries[key] = assembly.snapshot(constant).entry
            else:
                entry = assembly.allocate(Entry.dense(Role.TEMPORARY, value.dtype))
                self._entries[key] = assembly.store(self._host.number(number), entry)

    def _take_outputs(
        self, program: SavedProgram, inputs: list[int], outputs: list[Window]
    ) -> dict[int, Window]:
        """The window of each live slot, found by taking it from tensors that have no data."""
        joint, values, table = program.function.joint, self._assembly.values, self._assembly.entries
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

        given, computed = [hollow(table.whole(n)) for n in inputs], [*map(hollow, outputs)]
        results = [take(given, computed, values) for take in joint.result_parts]
        pairs = zip(program.outputs, joint.outputs, strict=False)
        return {slot: window(take(given, results, values)) for slot, take in pairs}

    def _window(self, tensor: Tensor) -> Window:
        if self._slots.is_result(tensor):
            return self._windows[self._slots.by_id[id(tensor)]]
        return self._assembly.entries.whole(self._entries[id(tensor)])

    def _next_state(self) -> tuple[dict[int, Window], dict[int, Any]]:
        """The next value of the tensors, and of the numbers, that the step replaces."""
        carried, counted, stay = dict[int, Window](), {}, self._staying()
        for path, old, new in self._changes:
            if isinstance(old, Tensor) and isinstance(new, Tensor):
                if (entry := self._entries.get(id(old))) is None:
                    continue  # Such as a gradient: the step never reads it.
                window = carried.setdefault(entry, self._window(new))
                is_shared = window != self._window(new) or (id(old) in stay and old is not new)
                if is_shared or old.requires_grad != new.requires_grad:
                    raise unsteady(path)
            elif isinstance(old, StandIn) and is_number(new):
                if isinstance(new, float) and not isinstance(old, float):
                    raise unsteady(path)
                counted[self._host.sources[old.name]] = new
            elif isinstance(new, StandIn) and not new.is_late and is_same(old, new.value):
                self._host.assume(new)
            elif not is_same(old, new):
                raise unsteady(path)
        return carried, counted

    def _staying(self) -> set[int]:
        """The `id` of each value that the state holds in a place which the step leaves alone."""
        assignments, leaves = self._run.assignments, list[Any]()
        replaced = {id(x) for slot in assignments for x in _containers(slot.value)}
        for slot in self._run.subject.snapshot.slots:
            stays = slot not in assignments and id(slot.holder) not in replaced
            if stays and (isinstance(slot.value, tuple | Tensor) or id(slot.value) in replaced):
                trees.flatten(slot.value, leaves)
        return set(map(id, leaves))

    def _check_carried(self, carried: Mapping[int, Window], written: set[int]) -> None:
        table = self._assembly.entries
        # Live, these would go on to share memory and see each other's writes. Copies would not.
        sources = [new.entry for entry, new in carried.items() if new.entry != entry]
        staying = {n for n in sources if n in self._assembly.state and n not in carried}
        if staying or len(set(sources)) < len(sources):
            for entry in written & {*carried, *staying}:
                raise Unsavable(f"it writes to `{table[entry].name}`, which may share its memory")
        for entry, new in carried.items():
            old = table[entry]
            is_alike = (old.shape, old.dtype) == (new.shape, table[new.entry].dtype)
            if not is_alike or table.whole(entry).may_overlap:
                raise unsteady(old.name)

    def _check_apart(self, written: set[int]) -> None:
        table, state = self._assembly.entries, self._assembly.state
        reaching: list[tuple[int, int]] = []
        for start, n in sorted((x.data_ptr(), n) for n, x in state.items() if x.numel()):
            reaching = [(end, m) for end, m in reaching if end > start]
            for _, m in reaching:
                if n in written or m in written:
                    raise Unsavable(f"`{table[n].name}` shares memory with `{table[m].name}`")
            reaching.append((start + table[n].bytes, n))

    def _result(self, path: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._assembly.tensor_result(path, self._window(value))
        if isinstance(value, StandIn):
            return self._assembly.number_result(path, self._host.number(value))
        return value


def _containers(value: Any) -> Iterator[Any]:
    if found := trees.children_of(value):
        yield from (value, getattr(value, "__dict__", value))
        for child in found[1]:
            yield from _containers(child)
