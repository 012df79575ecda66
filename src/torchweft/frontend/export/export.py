"""`export_joint`: runs a module and its backward once, on fake tensors."""

from __future__ import annotations

import contextlib
import enum
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweft.compat import private
from torchweft.compat.attributes import base_of, children_of, version_of
from torchweft.compat.export import reparametrized
from torchweft.compat.pytree import tree_unflatten
from torchweft.core.descriptors import (
    Buffer,
    Descriptor,
    Gradient,
    Mutation,
    Parameter,
    Tangent,
)
from torchweft.core.errors import CaptureError, Untraceable
from torchweft.core.options import Options
from torchweft.core.randomness import ForeignState
from torchweft.core.symbolic import SYMBOLIC_TYPES, Values
from torchweft.frontend.autograd.boundary import is_plain_view
from torchweft.frontend.autograd.joint import InputState
from torchweft.frontend.export.attributes import Attributes
from torchweft.frontend.export.call_log import CallLog
from torchweft.frontend.export.joint import Joint
from torchweft.frontend.export.plain import PlainGraph
from torchweft.frontend.export.recorder import ExportRecorder
from torchweft.frontend.export.shapes import Shapes, dims_by_leaf
from torchweft.frontend.export.signature import (
    GraphSignature,
    TensorSpec,
    flatten_call,
    flatten_result,
    guards_on,
    hints_of,
    name_of,
    parts_of,
)
from torchweft.frontend.origins import Author, author_of_file, frames_of, line_of_error, user_line
from torchweft.frontend.tracing import subclasses
from torchweft.frontend.tracing.fake_mode import new_fake_mode
from torchweft.frontend.tracing.subclasses import Structure
from torchweft.frontend.tracing.tracer import Tracer

_CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, enum.Enum, slice, range),
    *(torch.dtype, torch.device, torch.memory_format),
)
_REGISTER = (
    "which is no tensor, constant or container that PyTorch's pytrees know. "
    "For a dataclass, call torch.export.register_dataclass"
)


def export_joint(
    module: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> Joint:
    """The forward and the backward of `module(*args, **kwargs)` as one graph, for `compile_joint`.

    `dynamic_shapes` is as for `torch.export.export`. Neither the module nor an argument changes.
    """
    if not callable(module):
        raise TypeError(f"expected a module, not a {type(module).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, not a {type(args).__name__}")
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # A `ShapesCollection` or `AdditionalInputs`.
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, tuple(args), kwargs)
    try:
        with _exporting(torch.is_grad_enabled()):
            return _Export(module, args, kwargs or {}, dynamic_shapes).joint()
    except Untraceable as cause:
        raise CaptureError(
            f"{_line_of(cause, module)}: Weft cannot export {_layer_of(cause, module)}, "
            f"because {cause}."
        ) from cause


@contextlib.contextmanager
def _exporting(is_grad_enabled: bool) -> Iterator[None]:
    with (
        private.unset_fake_temporarily(),
        torch.inference_mode(False),
        torch.set_grad_enabled(is_grad_enabled),
    ):
        yield


def _owner_of(function: Callable[..., Any]) -> torch.nn.Module:
    """The module whose state it uses: itself, the one whose method it is, or an empty one."""
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()


def _forward_of(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.forward if isinstance(function, torch.nn.Module) else function


def _line_of(cause: Untraceable, function: Callable[..., Any]) -> str:
    code = getattr(_forward_of(function), "__code__", None)
    is_users = code and author_of_file(code.co_filename) is Author.USER
    start = code and is_users and f"{code.co_filename}:{code.co_firstlineno}"
    return line_of_error(cause) or start or user_line(sys._getframe())


def _layer_of(cause: Untraceable, function: Callable[..., Any]) -> str:
    paths = {id(layer): path for path, layer in _owner_of(function).named_modules()}
    inside = (paths.get(id(frame.f_locals.get("self"))) for frame, _ in frames_of(cause))
    return next((f"the layer `{path}`" for path in inside if path), "this")


def _state_of(module: torch.nn.Module) -> dict[Descriptor, tuple[Tensor, list[str]]]:
    """Each parameter and buffer once, with a name for each attribute that holds it.

    A layer that is used twice has two paths, but its attributes are the same ones.
    """
    names, layers = defaultdict(list), dict(module.named_modules())
    state: dict[Descriptor, tuple[Tensor, list[str]]] = {}
    for kind, named in ((Parameter, module.named_parameters), (Buffer, module.named_buffers)):
        for name, tensor in named(remove_duplicate=False):
            if name.rpartition(".")[0] in layers:
                names[id(tensor)].append(name)
                if len(names[id(tensor)]) == 1:
                    state[kind(name)] = tensor, names[id(tensor)]
    return state


def _holds_anyway(
    function: Callable[..., Any],
    call_log: CallLog,
    is_grad_enabled: bool,
    args: Any,
    kwargs: Any,
    sizes: Values,
) -> bool:
    with _exporting(is_grad_enabled):
        again = _Export(function, args, kwargs, None)
        with contextlib.suppress(Untraceable):
            again.joint()
            return again.call_log.at({}) == call_log.at(sizes)
    return False


class _Export:
    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, dynamic_shapes: Any
    ) -> None:
        self._function, self._module = function, _owner_of(function)
        self._env = private.ShapeEnv()
        self._fake_mode = new_fake_mode(self._env)
        self._shapes = Shapes(self._env)
        self._tracer = Tracer(self._fake_mode, Options(), ExportRecorder)
        self._recorder: Any = self._tracer.recorder
        state = _state_of(self._module)
        self._names = {descriptor: names for descriptor, (_, names) in state.items()}
        self._arguments, self._call_structure = flatten_call(args, kwargs)
        self._inputs = {x: self._stand_in(x, tensor, None) for x, (tensor, _) in state.items()}
        dims = dims_by_leaf(_forward_of(function), self._call_structure, dynamic_shapes)
        for (descriptor, leaf), dynamic in zip(self._arguments.items(), dims, strict=True):
            if isinstance(leaf, Tensor):
                self._inputs[descriptor] = self._stand_in(descriptor, leaf, dynamic)
            elif not isinstance(leaf, _CONSTANTS):
                raise Untraceable(f"{descriptor.path} is a {type(leaf).__name__}, {_REGISTER}")
            elif dynamic is not None:
                raise ValueError(f"only a tensor's sizes can vary, and {descriptor.path} is none")
        self._before = {x: InputState.of(fake, self._tracer) for x, fake in self._inputs.items()}
        self.call_log = CallLog(self._inputs.values())

    def _stand_in(self, descriptor: Any, real: Tensor, dims: Any) -> Tensor:
        """It is dense, so that a tensor of any other layout can be copied into it."""
        like = real
        if private.is_traceable_wrapper_subclass(real):
            if dims is not None:
                raise ValueError(f"{descriptor.path} is a tensor subclass, whose sizes cannot vary")
        elif torch.nn.parameter.is_lazy(real):
            raise Untraceable(f"{descriptor} is not initialised. Call the module once first")
        elif type(real) not in (Tensor, torch.nn.Parameter):
            raise Untraceable(f"{descriptor} is a {type(real).__name__} without __tensor_flatten__")
        elif real.layout is torch.strided and not (real.is_nested or real.is_quantized):
            shape = real.shape if dims is None else self._shapes.shape(real, dims, descriptor.path)
            order = range(real.dim()) if real.is_contiguous() else real.dim_order()
            with self._fake_mode:
                like = torch.empty_permuted(shape, [*order], dtype=real.dtype, device=real.device)
        requires_grad = real.requires_grad and torch.is_grad_enabled()
        return self._tracer.stand_in(like, "input", requires_grad, real.is_leaf)

    def joint(self) -> Joint:
        attributes, generators = Attributes(self._module), ForeignState()
        try:
            outputs = self._trace()
        finally:
            changed = attributes.restore()
        if generators.moved():
            raise Untraceable("the module draws from `random` or NumPy. Use PyTorch's generator")
        if changed:
            raise Untraceable(
                f"the forward changes `{changed[0]}`, which a graph cannot repeat. Return the "
                "value or keep it in a buffer; if it is a cache, call the module once first"
            )
        with self._fake_mode, private.enable_python_dispatcher(), private.disable_autocast():
            graph, inputs, returned = PlainGraph([*self._ends], self._env).rewrite(
                self._recorder.graph, self._placeholders, self._recorder.constants, outputs
            )
        return Joint(graph, inputs, returned, self._signature())

    def _trace(self) -> dict[Descriptor, Any]:
        """What the graph returns."""
        self._placeholders = self._nodes(self._inputs)
        state = {name: self._inputs[x] for x, names in self._names.items() for name in names}
        with (
            private.compiling(),
            private.ignoring_saved_tensor_hooks(),
            self._recorder.following_the_generator(),
            # A checkpoint reads the parameters again in the backward.
            reparametrized(self._module, dict(state)),
        ):
            self._run_forward()
            mutations = self._mutations()
            outputs = self._nodes(self._results | mutations)
            self._run_backward(mutations)
        return outputs | self._nodes(self._gradients)

    def _nodes(self, values: dict[Descriptor, Any]) -> dict[Descriptor, Any]:
        """The node that now computes each plain tensor. Anything else stays as it is."""
        return {
            name: self._recorder.storages.read(self._recorder.fake_of(part))
            if isinstance(part, Tensor)
            else part
            for descriptor, value in values.items()
            for name, part in zip(
                parts_of(descriptor, Structure.of(value)), subclasses.parts(value), strict=True
            )
        }

    def _run_forward(self) -> None:
        leaves = [self._inputs.get(x, leaf) for x, leaf in self._arguments.items()]
        args, kwargs = tree_unflatten(leaves, self._call_structure)
        with (
            torch.set_grad_enabled(torch.is_grad_enabled()),
            self._tracer.recording(),
            self.call_log,
        ):
            result = self._function(*args, **kwargs)
        self.call_log.note_result(result)
        after, structure = flatten_call(args, kwargs)
        if structure != self._call_structure or any(
            a is not b for a, b in zip(after.values(), leaves, strict=True)
        ):
            raise Untraceable("the forward changes a container that it was given. Change a copy")
        self._results, self._result_structure = flatten_result(result)
        for descriptor, leaf in self._results.items():
            if not isinstance(leaf, (Tensor, *_CONSTANTS, *SYMBOLIC_TYPES)):
                raise Untraceable(f"{descriptor} is a {type(leaf).__name__}, {_REGISTER}")

    def _mutations(self) -> dict[Descriptor, Tensor]:
        for descriptor, old in self._before.items():
            try:
                old.check(self._inputs[descriptor], self._tracer)
            except Untraceable as cause:
                raise Untraceable(
                    f"{cause} (`{name_of(descriptor)}`). Change only its values, as `copy_` does"
                ) from None
        written = {x: self._inputs[x] for x, old in self._before.items() if old.is_written}
        self._unversioned = frozenset(
            x for x, fake in written.items() if version_of(fake) == self._before[x].version
        )
        return {Mutation(x): value for x, value in (written | self._assigned()).items()}

    def _assigned(self) -> dict[Descriptor, Tensor]:
        """`self.buffer = value` counts as a write to the buffer."""
        now: dict[str, Tensor] = dict(self._module.named_parameters(remove_duplicate=False))
        now.update(self._module.named_buffers(remove_duplicate=False))
        assigned = {}
        for descriptor, names in self._names.items():
            old, new = self._inputs[descriptor], now.get(names[0])
            if all(now.get(name) is old for name in names):
                continue
            if len(names) > 1 or new is None or old.requires_grad or not _fits(new, old):
                raise Untraceable(
                    f"the forward assigns to `{names[0]}`. Only a buffer that is not tied can be "
                    "assigned to, and only a detached tensor of its own shape and type"
                )
            with self._tracer.recording():
                assigned[descriptor] = new.clone()
        return assigned

    def _run_backward(self, mutations: dict[Descriptor, Tensor]) -> None:
        ends = {x: y for x, y in self._results.items() if getattr(y, "requires_grad", False)}
        for descriptor, old in self._before.items():
            new = mutations.get(Mutation(descriptor))
            if new is not None and new.grad_fn is not old.grad_fn:
                # A view of it is taken again from the written input, and needs no tangent.
                ends = {x: y for x, y in ends.items() if not _is_view(y, new)}
                ends[Mutation(descriptor)] = new
        edges = {x: old.edge for x, old in self._before.items() if old.edge}
        self._ends = ends if edges else {}
        self._gradients: dict[Descriptor, Tensor] = {}
        if not self._ends:
            return
        self._recorder.forbid_writes(self._inputs.values())
        tangents, gradients = self._tracer.backward([*ends.values()], [*edges.values()])
        for descriptor, tangent in zip(ends, tangents, strict=True):
            sources = [self._recorder.storages.of(x).source for x in subclasses.parts(tangent)]
            names = parts_of(Tangent(descriptor), Structure.of(tangent))
            self._placeholders.update(zip(names, sources, strict=True))
        found = zip(edges, gradients, strict=True)
        self._gradients = {Gradient(x): value for x, value in found if value is not None}

    def _signature(self) -> GraphSignature:
        inputs = {
            x: TensorSpec.of(self._inputs[x], bool(old.edge)) for x, old in self._before.items()
        }
        returned = self._results | self._gradients
        hints, is_grad_enabled = hints_of(self._env, inputs.values()), torch.is_grad_enabled()
        return GraphSignature(
            arguments=[*self._arguments],
            call_structure=self._call_structure,
            results=[*self._results],
            result_structure=self._result_structure,
            inputs=inputs,
            constants={x: leaf for x, leaf in self._arguments.items() if x not in inputs},
            outputs={
                x: TensorSpec.of(y, y.requires_grad)
                for x, y in returned.items()
                if isinstance(y, Tensor)
            },
            hints=hints,
            guards=guards_on(self._env, hints),
            limits=self._shapes.limits(),
            holds_anyway=functools.partial(
                _holds_anyway, self._function, self.call_log, is_grad_enabled
            )
            if hints
            else None,
            module=self._module,
            names=self._names,
            submodules={
                path: (x, {**children_of(x)}, x.training)
                for path, x in self._module.named_modules()
            },
            is_grad_enabled=is_grad_enabled,
            unversioned=self._unversioned,
        )


def _is_view(tensor: Tensor, base: Tensor) -> bool:
    is_plain = not private.is_traceable_wrapper_subclass(base)
    return is_plain and (tensor is base or (base_of(tensor) is base and is_plain_view(tensor)))


def _fits(new: Tensor, old: Tensor) -> bool:
    kinds = [(x.shape, x.dtype, x.device, Structure.of(x), x.requires_grad) for x in (new, old)]
    return kinds[0] == kinds[1]
