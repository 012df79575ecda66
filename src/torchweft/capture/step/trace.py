"""Runs a step once on fake arguments, and leaves the user's state exactly as it was."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from torchweft.capture.boundary import Boundary, Take, plain_results
from torchweft.capture.composites import EagerComposites
from torchweft.capture.step import blame, trees
from torchweft.capture.step.adapted import adapted
from torchweft.capture.step.changes import HANDED_TYPES, Changes, undo
from torchweft.capture.step.observer import Observer
from torchweft.capture.step.recorder import StepRecorder
from torchweft.capture.step.scalars import Scalars, is_number
from torchweft.capture.step.scaling import tracing_scalers
from torchweft.capture.step.shadows import Shadows
from torchweft.capture.step.stand_ins import StandIns, Varying
from torchweft.capture.step.state import State
from torchweft.capture.tracing import Tracer
from torchweft.core import graph as aten_graph
from torchweft.core import private
from torchweft.core.errors import CaptureError, Untraceable
from torchweft.core.interrupts import postponing_interrupts
from torchweft.core.options import Options
from torchweft.core.symbolic import frozen

aten = torch.ops.aten


class ChangesState(CaptureError):
    """The step changes Python state in a way that a graph cannot. That may be a first use."""


class StartsOptimizer(ChangesState):
    """An optimizer makes the state of a parameter, which it does only once."""


class StepTrace:
    """The graph takes the tensors among the leaves of the arguments, and then `state_tensors`."""

    graph: Graph

    @postponing_interrupts()
    def __init__(
        self,
        step: Callable[..., Any],
        owners: Sequence[Any],
        structure: trees.Structure,
        leaves: Sequence[Any],
        varying: Varying,
        options: Options,
    ) -> None:
        self.scalars, self.varying = Scalars(), varying
        self.stand_ins = StandIns(self.scalars, varying)
        self.state = State(self.stand_ins.substitute)
        fake_mode = private.FakeTensorMode(shape_env=self.scalars.shape_env)
        recorder = functools.partial(StepRecorder, scalars=self.scalars, state=self.state)
        self._tracer = Tracer(fake_mode, options, recorder)
        self._recorder = cast(Any, self._tracer.recorder)
        shadows = Shadows(self.scalars, self.state, options)
        composites = EagerComposites(options.eager_random)
        self._observer = Observer(self.state, shadows, self._recorder.on_random_state, composites)
        try:
            try:
                for owner in owners:
                    self.state.reach(owner, type(owner).__name__)
                self.state.reach(step, "step")
                self.arguments = [self._argument(n, leaf) for n, leaf in enumerate(leaves)]
                self.argument_symbols = [_numbers_of(argument) for argument in self.arguments]
                with adapted(owners, options, self._recorder.perform):
                    results = self._run(step, structure)
            finally:
                changes = undo(self.state, self.stand_ins.values)
                was_attached = self._detach_state()
            self._refuse_what_is_lost(results, changes, was_attached)
            self._finish(self._handed_back(results, changes))
        except Untraceable as cause:
            line = blame.line_of_error(cause, self._observer.user_code)
            raise CaptureError(f"{line}: {cause}.") from cause

    def _argument(self, position: int, leaf: Any) -> Any:
        name = f"argument {position}"
        if not isinstance(leaf, Tensor):
            self.state.reach(leaf, name)
            varies = position in self.varying.numbers and is_number(leaf)
            return self.scalars.symbol(leaf, name) if varies else leaf
        if leaf.grad_fn is not None or private.is_traceable_wrapper_subclass(leaf):
            raise Untraceable(
                "an argument is a tensor subclass or has an autograd history. "
                "Pass a plain, detached tensor"
            )
        like = leaf
        if dims := self.varying.dims.get(position):
            with self._recorder.fake_mode:
                like = torch.empty_strided(
                    *self.scalars.layout(leaf, sorted(dims), name),
                    dtype=leaf.dtype,
                    device=leaf.device,
                )
        fake = self._tracer.stand_in(like, "argument", leaf.requires_grad)
        self._recorder.real_inputs[self._recorder.storages.of(fake).root] = leaf
        return fake

    def _run(self, step: Callable[..., Any], structure: trees.Structure) -> list[Any]:
        """The leaves of the result, taken before the state that it may be part of is restored."""
        args, kwargs = passed = trees.unflatten(structure, iter(self.arguments))
        try:
            with (
                torch.compiler.set_stance("force_eager"),  # What is compiled inside joins the step.
                _keeping_global_state(),
                self._recorder.catching_rebinds(),
                tracing_scalers(),
                self._tracer.recording(),
                self._observer.watching(),
            ):
                result = step(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            if blame.is_users_own(error):
                raise
            raise Untraceable(
                f"the step cannot be traced: {str(error).rstrip('.')}. If it runs uncompiled, "
                "do that part outside it, on what it returns"
            ) from error
        after: list[Any] = []
        if trees.flatten(passed, after) != structure or any(
            a is not b for a, b in zip(after, self.arguments, strict=True)
        ):
            raise Untraceable("the step changes a container that it was given. Change a copy of it")
        leaves: list[Any] = []
        self.result_structure = trees.flatten(result, leaves)
        return leaves

    def _detach_state(self) -> bool:
        """Whether the trace had given any real tensor an autograd history."""
        attached = [real for real, _ in self._recorder.lifted.values() if real.grad_fn is not None]
        for tensor in attached:
            tensor.detach_()
        return bool(attached)

    def _refuse_what_is_lost(
        self, results: list[Any], changes: Changes, was_attached: bool
    ) -> None:
        if was_attached:
            raise Untraceable(
                "the step writes a value that needs a gradient into its state. Detach the value"
            )
        for path in changes.others:
            raise (StartsOptimizer if changes.starts_optimizer else ChangesState)(
                f"{blame.line_of_path(path, self._observer.user_code)}: the step changes `{path}` "
                "on every call, which a compiled step cannot repeat. Do that outside it, on what "
                "it returns."
            )
        if unknown := [x for x in results if not isinstance(x, HANDED_TYPES)]:
            raise Untraceable(
                f"the step returns a {type(unknown[0]).__name__}. Return tensors and numbers, "
                "nested in tuples, lists, dicts or dataclasses"
            )

    def _handed_back(self, results: list[Any], changes: Changes) -> list[Any]:
        """What a call hands to Python: assignments, new `data`, arguments' gradients, results."""
        recorder = self._recorder
        handed: list[Any] = []
        self.assigned = [(slot, trees.flatten(x, handed)) for slot, x in changes.assignments]
        tensors = [x for x in self.arguments if isinstance(x, Tensor)]
        self.rebound = [
            n for n, key in enumerate(recorder.lifted, len(tensors)) if key in recorder.rebound
        ]
        handed += (recorder.rebound[key] for key in recorder.lifted if key in recorder.rebound)
        self.differentiated = [
            n for n, x in enumerate(tensors) if x.requires_grad and x.grad is not None
        ]
        handed += [*(tensors[n].grad for n in self.differentiated), *results]
        with self._tracer.recording(), torch.no_grad():
            detached = {
                id(x): x.detach()
                if x.requires_grad and isinstance(x, private.FakeTensor)
                else recorder.fake_of(x)
                for x in handed
                if isinstance(x, Tensor)
            }
        return [detached.get(id(x), x) for x in handed]

    def _finish(self, handed: list[Any]) -> None:
        recorder, storages = self._recorder, self._recorder.storages
        self.state_tensors = [real for real, _ in recorder.lifted.values()]
        inputs = [x for x in self.arguments if isinstance(x, Tensor)]
        inputs += (fake for _, fake in recorder.lifted.values())
        boundary = Boundary(inputs, handed, storages)
        self.handed_numbers = {
            n: frozen(x) for n, x in enumerate(handed) if not isinstance(x, Tensor)
        }
        input_storages = self._storages_of(inputs)
        self.written = [n for n, storage in enumerate(input_storages) if storage.is_written]
        for storage in map(input_storages.__getitem__, self.written):
            recorder.emit(aten_graph.write_back, (storage.source, storage.root), None)
        outputs, self.result_parts = plain_results(boundary.tensors, [], input_storages, storages)
        self.outputs: list[Take] = boundary.takes
        self.draws = bool(recorder.graph.find_nodes(op="call_function", target=aten_graph.uniform))
        recorder.drop_unneeded_random_states()
        known = {symbol.name for symbol in self.scalars.shape_env.backed_var_to_val}
        self.graph = self._tracer.finish(outputs, known)
        used = _symbols_used(self.graph)
        if any(name in used for name, _, _ in self.scalars.late):
            raise Untraceable(
                "the step computes with `math` or `int` on the value of a tensor, and gives the "
                "result to an operator. Use PyTorch's functions on the tensor"
            )
        self.late_items = _items_read_last(self.graph, used)

    def _storages_of(self, inputs: list[Tensor]) -> list[Any]:
        storages = self._recorder.storages
        found = [storages.find(x) for x in inputs]
        sources = [storage and storage.source for storage in found]
        if sources != aten_graph.placeholders(self._recorder.graph) or any(
            storages.read(x) is not storage.root for x, storage in zip(inputs, found, strict=True)
        ):
            raise Untraceable(
                "the step changes the shape or the storage of a tensor. Do that outside it"
            )
        return found


def _numbers_of(argument: Any) -> list[Any]:
    numbers = (*argument.shape, *argument.stride()) if isinstance(argument, Tensor) else [argument]
    return [*map(frozen, numbers)]


@contextlib.contextmanager
def _keeping_global_state() -> Iterator[None]:
    numpy_random = sys.modules.get("numpy.random")
    settings, before = private.GlobalStateGuard(), numpy_random and numpy_random.get_state()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
            if not settings.check():
                raise Untraceable(
                    "the step changes a global setting of PyTorch. Do that outside it"
                )
        if numpy_random and pickle.dumps(numpy_random.get_state()) != pickle.dumps(before):
            raise Untraceable("the step draws from NumPy's generator. Use PyTorch's random numbers")
    finally:
        if numpy_random:
            numpy_random.set_state(before)


def _symbols_used(graph: Graph) -> set[str]:
    return {
        symbol.name
        for node in graph.nodes
        for value in tree_leaves((node.args, node.kwargs))
        if isinstance(value, sympy.Basic)
        for symbol in value.free_symbols
    }


def _items_read_last(graph: Graph, used: set[str]) -> dict[str, int]:
    """An `item()` that the graph has no use for becomes an output: its symbol, and its position."""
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
