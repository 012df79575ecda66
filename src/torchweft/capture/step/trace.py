"""Runs a step once on fake arguments, and leaves the user's state exactly as it was."""

from __future__ import annotations

import functools
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from torchweft.capture.boundary import Boundary, Take, plain_results
from torchweft.capture.step import trees
from torchweft.capture.step.changes import Changes, undo
from torchweft.capture.step.observer import Observer
from torchweft.capture.step.origins import Author, author_of_file, line_that_names
from torchweft.capture.step.recorder import StepRecorder
from torchweft.capture.step.scalars import Scalars, is_number
from torchweft.capture.step.state import ATOMS, Slot, State
from torchweft.capture.tracing import Tracer
from torchweft.core import graph as aten_graph
from torchweft.core import private
from torchweft.core.errors import CaptureError, Untraceable
from torchweft.core.options import Options
from torchweft.core.symbolic import SYMBOLIC_TYPES, frozen

aten = torch.ops.aten
_OTHER_IMPLEMENTATIONS = ("foreach", "fused")


class ChangesState(CaptureError):
    """The step changes Python state in a way that a graph cannot. That may be a first use."""


@dataclass
class Varying:
    """What has been seen to change from call to call, and so is traced as a symbol."""

    slots: dict[tuple[int, Any], Slot] = field(default_factory=dict)
    numbers: set[int] = field(default_factory=set)
    dims: dict[int, set[int]] = field(default_factory=dict)
    """By the position of a leaf of the arguments, as `numbers` is."""


class StepTrace:
    """The graph takes the tensors among the leaves of the arguments, and then `state_tensors`."""

    graph: Graph

    def __init__(
        self,
        step: Callable[..., Any],
        owners: Sequence[Any],
        structure: trees.Structure,
        leaves: Sequence[Any],
        varying: Varying,
        options: Options,
    ) -> None:
        self.scalars, self.state, self._varying = Scalars(), State(self._substitute), varying
        self.symbolic_slots: dict[Slot, list[Any]] = {}
        """The expression of each number in the slot."""
        self._stand_ins: dict[Slot, Any] = {}
        fake_mode = private.FakeTensorMode(shape_env=self.scalars.shape_env)
        recorder = functools.partial(StepRecorder, scalars=self.scalars, state=self.state)
        self._tracer = Tracer(fake_mode, options, recorder)
        self._recorder = cast(Any, self._tracer.recorder)
        self._observer = Observer(self.state, self._recorder.on_random_state)
        self._step = step
        try:
            try:
                for owner in owners:
                    self.state.reach(owner, type(owner).__name__)
                self.state.reach(step, "step")
                self.arguments = [self._argument(n, leaf) for n, leaf in enumerate(leaves)]
                self.argument_symbols = [_numbers_of(argument) for argument in self.arguments]
                result = self._run(structure, options)
            finally:
                changes = undo(self.state, self._stand_ins)
            self._finish(result, changes)
        except Untraceable as cause:
            raise CaptureError(f"{self._line_of(cause)}: {cause}.") from cause

    def _substitute(self, slot: Slot) -> None:
        is_setting = any(slot.holder is g for o in self.state.optimizers for g in o.param_groups)
        if is_setting and slot.key in _OTHER_IMPLEMENTATIONS:
            self._stand_ins[slot] = False  # The plain one computes the same, and fuses.
        elif is_setting or slot.identity in self._varying.slots:
            numbers = slot.value if type(slot.value) in (tuple, list) else [slot.value]
            if not all(map(is_number, numbers)) or isinstance(slot.value, list):
                return
            symbols = [self.scalars.symbol(float(n) if is_setting else n) for n in numbers]
            self.symbolic_slots[slot] = [*map(frozen, symbols)]
            self._stand_ins[slot] = tuple(symbols) if type(slot.value) is tuple else symbols[0]
        if slot in self._stand_ins:
            try:
                slot.write(self._stand_ins[slot])
            except TypeError:  # A class's namespace is read-only, so its numbers stay constants.
                del self._stand_ins[slot], self.symbolic_slots[slot]

    def _argument(self, position: int, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            self.state.reach(leaf, f"argument {position}")
            return (
                self.scalars.symbol(leaf)
                if position in self._varying.numbers and is_number(leaf)
                else leaf
            )
        if leaf.grad_fn is not None or private.is_traceable_wrapper_subclass(leaf):
            raise Untraceable(
                "an argument is a tensor subclass or has an autograd history. "
                "Pass a plain, detached tensor"
            )
        like = leaf
        if dims := self._varying.dims.get(position):
            with self._recorder.fake_mode:
                like = torch.empty_strided(
                    *self.scalars.layout(leaf, sorted(dims)), dtype=leaf.dtype, device=leaf.device
                )
        fake = self._tracer.stand_in(like, "argument", leaf.requires_grad)
        self._recorder.real_inputs[self._recorder.storages.of(fake).root] = leaf
        return fake

    def _run(self, structure: trees.Structure, options: Options) -> Any:
        args, kwargs = passed = trees.unflatten(structure, iter(self.arguments))
        settings, numpy_state = private.GlobalStateGuard(), _numpy_random_state()
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled()), self._tracer.recording():
                with self._observer.watching():
                    result = self._step(*args, **kwargs)
                if not settings.check():
                    raise Untraceable(
                        "the step changes a global setting of PyTorch. Do that outside it"
                    )
        except (RuntimeError, TypeError) as error:
            if (
                author_of_file(traceback.extract_tb(error.__traceback__)[-1].filename)
                is Author.USER
                and "Sym" not in str(error)
                and "Fake" not in str(error)
            ):
                raise
            raise Untraceable(f"the step cannot be traced: {error}") from error
        if _numpy_random_state() != numpy_state:
            raise Untraceable("the step draws from NumPy's generator. Use PyTorch's random numbers")
        after: list[Any] = []
        if trees.flatten(passed, after) != structure or any(
            a is not b for a, b in zip(after, self.arguments, strict=True)
        ):
            raise Untraceable("the step changes a container that it was given. Change a copy of it")
        return result

    def _line_of(self, error: BaseException | None) -> str:
        line = None
        while error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if author_of_file(frame.filename) is Author.USER]
            line = f"{own[-1].filename}:{own[-1].lineno}" if own else line
            error = error.__cause__
        code = next(iter(self._observer.user_code), getattr(self._step, "__code__", None))
        return line or (f"{code.co_filename}:{code.co_firstlineno}" if code else "the step")

    def _refuse(self, path: str) -> None:
        names = reversed(re.findall(r"[A-Za-z_]\w*", path))
        lines = (line_that_names(name, self._observer.user_code) for name in names)
        raise ChangesState(
            f"{next(filter(None, lines), self._line_of(None))}: the step changes `{path}` on every "
            "call, which a compiled step cannot repeat. Do that outside it, on what it returns."
        )

    def _finish(self, result: Any, changes: Changes) -> None:
        recorder, storages = self._recorder, self._recorder.storages
        attached = [real for real, _ in recorder.lifted.values() if real.grad_fn is not None]
        for tensor in attached:
            tensor.detach_()
        if attached:
            raise Untraceable(
                "the step writes a value that needs a gradient into its state. Detach the value"
            )
        for path in changes.others:
            self._refuse(path)
        leaves: list[Any] = []
        self.result_structure = trees.flatten(result, leaves)
        if unknown := [x for x in leaves if not isinstance(x, (Tensor, *ATOMS, *SYMBOLIC_TYPES))]:
            raise Untraceable(
                f"the step returns a {type(unknown[0]).__name__}. Return tensors and numbers, "
                "nested in tuples, lists, dicts or dataclasses"
            )
        tensors = [x for x in self.arguments if isinstance(x, Tensor)]
        self.assigned = [slot for slot, _ in changes.assignments]
        self.differentiated = [
            n for n, x in enumerate(tensors) if x.requires_grad and x.grad is not None
        ]
        handed = [
            *(value for _, value in changes.assignments),
            *(tensors[n].grad for n in self.differentiated),
            *leaves,
        ]
        with self._tracer.recording(), torch.no_grad():
            detached = {
                id(x): x.detach()
                if x.requires_grad and isinstance(x, private.FakeTensor)
                else recorder.fake_of(x)
                for x in handed
                if isinstance(x, Tensor)
            }
        self.state_tensors = [real for real, _ in recorder.lifted.values()]
        inputs = tensors + [fake for _, fake in recorder.lifted.values()]
        boundary = Boundary(inputs, [detached.get(id(x), x) for x in handed], storages)
        input_storages = [storages.find(x) for x in inputs]
        if [storage and storage.source for storage in input_storages] != aten_graph.placeholders(
            recorder.graph
        ) or any(
            storages.read(x) is not s.root for x, s in zip(inputs, input_storages, strict=True)
        ):
            raise Untraceable(
                "the step changes the shape or the storage of a tensor. Do that outside it"
            )
        self.written = [n for n, storage in enumerate(input_storages) if storage.is_written]
        for n in self.written:
            recorder.emit(
                aten_graph.write_back, (input_storages[n].source, input_storages[n].root), None
            )
        outputs, self.result_parts = plain_results(boundary.tensors, [], input_storages, storages)
        self.outputs: list[Take] = boundary.takes
        self.draws = bool(recorder.graph.find_nodes(op="call_function", target=aten_graph.uniform))
        recorder.drop_unneeded_random_states()
        known = {symbol.name for symbol in self.scalars.shape_env.backed_var_to_val}
        self.graph = self._tracer.finish(outputs, known)
        self.late_items = _items_read_last(self.graph)


def _numbers_of(argument: Any) -> list[Any]:
    numbers = (*argument.shape, *argument.stride()) if isinstance(argument, Tensor) else [argument]
    return [*map(frozen, numbers)]


def _numpy_random_state() -> Any:
    module = sys.modules.get("numpy.random")
    return module and (module.get_state()[1].tobytes(), module.get_state()[2:])


def _items_read_last(graph: Graph) -> dict[str, int]:
    """An `item()` that the graph has no use for becomes an output: its symbol, and its position."""
    used = {
        symbol.name
        for node in graph.nodes
        for value in tree_leaves((node.args, node.kwargs))
        if isinstance(value, sympy.Basic)
        for symbol in value.free_symbols
    }
    outputs, late = aten_graph.outputs(graph), {}
    for node in graph.find_nodes(op="call_function", target=aten._local_scalar_dense.default):
        if "binds" in node.meta and used.isdisjoint(node.meta["binds"]):
            operand: Node = node.args[0]
            with graph.inserting_before(node):
                outputs.append(
                    aten_graph.add_node(graph, aten.clone.default, operand, like=operand)
                )
            late[next(iter(node.meta["binds"]))] = len(outputs) - 1
            graph.erase_node(node)
    graph.output_node().args = (outputs,)
    return late
