"""Turns a trace into a step that stands alone.

Each tensor and each varying number of the Python state becomes an entry of the saved step. Where
the live step assigns to that state, the saved one overwrites the entry, so it must keep its form.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.fx.node import map_aggregate

from torchweft import pipeline
from torchweft.core.errors import Unsavable
from torchweft.core.records import GraphRecord
from torchweft.core.symbolic import evaluator, frozen
from torchweft.frontend.snapshot import trees
from torchweft.frontend.snapshot.state import ATOMS, is_same
from torchweft.frontend.standalone import forms, names
from torchweft.frontend.standalone.host import Host
from torchweft.frontend.standalone.numbers import NumberProxy, is_number
from torchweft.frontend.standalone.trace import StepTrace, unsteady
from torchweft.lowering.sizes import Sizes
from torchweft.runtime.executable import Executable
from torchweft.saving.assembly import Assembly
from torchweft.saving.codec import Reference
from torchweft.saving.entries import Window
from torchweft.saving.folder import Contents
from torchweft.saving.package import Interface, package
from torchweft.saving.program import ProgramWriter
from torchweft.targets.registry import Targets
from torchweft.targets.target import Use


class Writer:
    def __init__(self, trace: StepTrace) -> None:
        self._trace, self._assembly = trace, Assembly()
        self._executable = _compile(trace)
        self._host = Host(self._assembly, trace)
        self._entries: dict[int, int] = {}
        """By the `id` of a real tensor."""
        self.has_branches = False
        """Whether the step's Python may take another path in a later call."""

    def contents(self) -> Contents:
        trace, assembly, host = self._trace, self._assembly, self._host
        leaves = self._take_arguments()
        weights, groups = self._keep_tensors(), self._keep_numbers()
        self._inputs = {
            x: self._entries[id(real)] for x, (real, _) in trace.recorder.inputs.items()
        }
        host.before_the_program(self._inputs)

        assembly.start_stages()
        outputs = ProgramWriter(assembly, self._executable, [*self._inputs.values()]).outputs
        self._outputs = dict(zip(trace.outputs, outputs, strict=True))
        for name, (_, tensor) in trace.calls.reads.items():
            host.bind(name, assembly.snapshot(self._window(tensor)).entry)
        host.after_the_program()

        carried, counted = self._next_state()
        overwritten = {self._inputs[node] for node in trace.written}
        self._check_carried(carried, overwritten)
        self._check_apart(overwritten)
        paths = forms.paths(trace.structure, "")
        results = [self._result(*pair) for pair in zip(paths, trace.results, strict=True)]
        assembly.finish(carried, {entry: host.number(new) for entry, new in counted.items()})
        host.check({*counted, *carried, *overwritten})
        self.has_branches = host.warn_of_branches(counted)
        arguments = forms.plain_tree(trace.subject.structure, iter(leaves))
        result = forms.plain_tree(trace.structure, iter(results))
        interface = Interface(arguments, leaves, result, weights, groups, trace.draws)
        return package(assembly, self._executable, interface)

    def _take_arguments(self) -> list[Any]:
        """Gives the leaves as the manifest has them."""
        trace, assembly, saved = self._trace, self._assembly, list[Any]()
        written = {id(trace.recorder.inputs[node][0]) for node in trace.written}
        subject = trace.subject
        for path, leaf, traced in zip(subject.paths, subject.leaves, trace.leaves, strict=True):
            if isinstance(leaf, Tensor):
                reference, entry = assembly.tensor_argument(path, leaf, id(leaf) in written)
                self._entries[id(leaf)] = entry
                self._host.arguments.add(entry)
            elif isinstance(traced, NumberProxy):
                reference = assembly.number_argument(path, type(traced.value))
                self._host.bind(traced.name, reference.content)
                self._host.arguments.add(reference.content)
            else:
                is_atom = isinstance(leaf, ATOMS)
                reference = leaf if is_atom else Reference("object", type(leaf).__name__)
            saved.append(reference)
        return saved

    def _keep_tensors(self) -> dict[str, int]:
        """Gives the entry of each weight."""
        trace, entries, assembly = self._trace, self._entries, self._assembly
        owners, snapshot = trace.subject.owners, trace.subject.snapshot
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
        for tensor, _ in trace.recorder.inputs.values():
            if id(tensor) not in entries:
                entries[id(tensor)] = assembly.keep(known[id(tensor)], tensor)
        return {name: entries[id(tensor)] for name, tensor, _ in weights}

    def _keep_numbers(self) -> list[dict[str, Any]]:
        """Gives the optimizers' groups, with a reference for each setting that may change."""
        trace, host = self._trace, self._host
        groups = {id(group): (n, dict(group)) for n, group in enumerate(trace.subject.groups)}
        for slot, value in trace.proxies.items():
            name = slot.path
            if id(slot.holder) in groups:
                place, settings = groups[id(slot.holder)]
                name, settings[slot.key] = f"param_groups.{place}.{slot.key}", value
            structure, leaves = trees.flatten(value)
            for n, leaf in enumerate(leaves):
                if isinstance(leaf, NumberProxy):
                    own = name if structure is None else f"{name}.{n}"
                    host.bind(leaf.name, self._assembly.keep(own, leaf.value))

        def setting(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(map(setting, value))
            if isinstance(value, NumberProxy):
                return Reference("number", host.sources[value.name])
            if id(value) in self._entries and value.numel() == 1:
                return Reference("number", self._entries[id(value)])
            return value if isinstance(value, ATOMS) else None

        return [
            {k: setting(x) for k, x in settings.items() if k not in ("params", "param_names")}
            for _, settings in groups.values()
        ]

    def _window(self, tensor: Tensor) -> Window:
        recorder, table = self._trace.recorder, self._assembly.entries
        storage = recorder.storages.of(fake := recorder.fake_of(tensor))
        source = storage.source
        whole = table.whole(self._inputs[source]) if source else self._outputs[storage.root]
        layout = map_aggregate((tuple(fake.shape), *storage.place_of(fake)), frozen)
        try:
            shape, strides, offset = evaluator(layout)(self._assembly.values)
        except NameError:
            raise Unsavable("it gives a slice whose bounds depend on a tensor's values") from None
        return Window(whole.entry, shape, strides, whole.offset + offset)

    def _changes(self) -> Iterator[tuple[str, Any, Any]]:
        """The path, the old value and the new one of each leaf that the step replaces."""
        for slot, value in self._trace.assignments.items():
            before, old = trees.flatten(self._trace.proxies.get(slot, slot.value))
            after, new = trees.flatten(value)
            if before != after:
                raise unsteady(slot.path)
            yield from ((slot.path, *pair) for pair in zip(old, new, strict=True))

    def _next_state(self) -> tuple[dict[int, Window], dict[int, Any]]:
        """The next value of the tensors, and of the numbers, that the step replaces."""
        rebound, counted, stay = self._trace.recorder.rebound, {}, self._staying()
        carried = {self._entries[key]: self._window(new) for key, new in rebound.items()}
        for path, old, new in self._changes():
            if isinstance(old, Tensor) and isinstance(new, Tensor):
                if (entry := self._entries.get(id(old))) is None:
                    continue  # Such as a gradient: the step never reads it.
                window = carried.setdefault(entry, self._window(new))
                is_shared = window != self._window(new) or (id(old) in stay and old is not new)
                if is_shared or old.requires_grad != new.requires_grad:
                    raise unsteady(path)
            elif isinstance(old, NumberProxy) and is_number(new):
                if isinstance(new, float) and not isinstance(old, float):
                    raise unsteady(path)
                counted[self._host.sources[old.name]] = new
            elif isinstance(new, NumberProxy) and not new.is_late and is_same(old, new.value):
                self._host.assume(new)
            elif not is_same(old, new):
                raise unsteady(path)
        return carried, counted

    def _staying(self) -> set[int]:
        """The `id` of each value that the state holds in a place which the step leaves alone."""
        assignments, leaves = self._trace.assignments, list[Any]()
        replaced = {id(x) for slot in assignments for x in _containers(slot.value)}
        for slot in self._trace.subject.snapshot.slots:
            stays = slot not in assignments and id(slot.holder) not in replaced
            if stays and (isinstance(slot.value, tuple | Tensor) or id(slot.value) in replaced):
                leaves += trees.leaves(slot.value)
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
        if isinstance(value, NumberProxy):
            return self._assembly.number_result(path, self._host.number(value))
        return value


def _compile(trace: StepTrace) -> Executable:
    options, sizes = trace.recorder.options, Sizes(trace.scalars.shape_env)
    targets, record = Targets.local(options, Use(is_standalone=True)), GraphRecord()
    every_row = replace(options, skip_rows=False)  # Only Python makes a list of rows.
    graph = pipeline.prepare_step(trace.graph, targets, every_row, sizes)
    return pipeline.load(pipeline.compile(graph, targets, options, sizes, record), record)


def _containers(value: Any) -> Iterator[Any]:
    if found := trees.children_of(value):
        yield from (value, getattr(value, "__dict__", value))
        for child in found[1]:
            yield from _containers(child)
