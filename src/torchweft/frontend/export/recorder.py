"""The recorder for an export, which leaves operators as the module called them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchweft.compat import private, schemas
from torchweft.core.errors import Untraceable
from torchweft.core.listening import listening
from torchweft.core.options import Options
from torchweft.frontend.tracing import subclasses
from torchweft.frontend.tracing.aliasing import Storage
from torchweft.frontend.tracing.python import GeneratorListener, PythonRecorder
from torchweft.frontend.tracing.recorder import tensors_in
from torchweft.frontend.tracing.tracer import Tracer

aten = torch.ops.aten
_HIDDEN = "is no parameter, buffer or argument. Register it with the module, or pass it in"


class ExportRecorder(PythonRecorder):
    """Decompositions and random numbers depend on options, so they wait for `compile_joint`."""

    keeps_loops = False

    def __init__(self, fake_mode: Any, options: Options, tracer: Tracer) -> None:
        super().__init__(fake_mode, options, tracer)
        self._drawn: list[tuple[Any, list[Node]]] = []
        self._next_draw = 0
        self.constants: dict[Node, Tensor] = {}
        self._read_only: dict[Storage, str] = {}

    def fake_of(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, private.FakeTensor) or id(tensor) in self.lifted:
            return super().fake_of(tensor)
        if tensor.requires_grad:
            raise Untraceable(f"a tensor that needs a gradient {_HIDDEN}")
        fake = super().fake_of(tensor)
        storage = self.storages.of(fake)
        self.constants[storage.root] = tensor
        self._read_only[storage] = f"a tensor that is written to {_HIDDEN}"
        return fake

    def forbid_writes(self, inputs: Iterable[Tensor]) -> None:
        for part in (part for tensor in inputs for part in subclasses.parts(tensor)):
            self._read_only[self.storages.of(part)] = (
                "the backward writes to a parameter, a buffer or an argument. "
                "Do that in a custom operator, to a tensor of its own"
            )

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten.as_strided.default and self._is_given(args[0]):
            raise Untraceable("as_strided reads the memory of an input. Give it a clone")
        return super()._dispatch(op, args, kwargs)

    def _is_given(self, tensor: Tensor) -> bool:
        source = self.storages.of(tensor).source
        return source is not None and "backward" not in source.meta

    def _mutate(self, op: Any, args: Any, kwargs: Any) -> Any:
        named = schemas.by_name(op, args, kwargs)
        for tensor in tensors_in([named.get(name) for name in schemas.written_arguments(op)]):
            if reason := self._read_only.get(self.storages.of(tensor)):
                raise Untraceable(reason)
        return super()._mutate(op, args, kwargs)

    def _rewritten(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self._decomposition(op) and op is not aten.native_batch_norm.default:
            return NotImplemented
        return super()._rewritten(op, args, kwargs)

    def _without_operands(self, op: Any, args: Any, kind: Any) -> None:
        return None

    def _call(self, op: Any, args: Any, kwargs: Any, kind: Any, is_effect: bool) -> list[Node]:
        tags = getattr(getattr(op, "op", op), "tags", ())
        if not is_effect or torch.Tag.nondeterministic_seeded not in tags:
            return super()._call(op, args, kwargs, kind, is_effect)
        if self._next_draw == len(self._drawn):
            self._drawn.append((op, super()._call(op, args, kwargs, kind, is_effect)))
            nodes = self._drawn[-1][1]
        elif self._drawn[self._next_draw][0] == op and private.current_autograd_node():
            first = self._drawn[self._next_draw][1]
            nodes = [self.emit(aten.clone.default, [x], x.meta["type"]) for x in first]
        else:
            raise Untraceable("the module winds PyTorch's generator back. Do that outside it")
        self._next_draw += 1
        return nodes

    @contextlib.contextmanager
    def following_the_generator(self) -> Iterator[None]:
        """A checkpoint winds the generator back, and must then get the numbers that it drew."""
        refusals = []

        def refuse(verb: str) -> None:
            cause = f"the module {verb} PyTorch's generator. Do that outside it"
            refusals.append(Untraceable(cause))
            raise refusals[0]

        go_back = functools.partial(setattr, self, "_next_draw")
        with listening(GeneratorListener(lambda state: self._next_draw, go_back, refuse)):
            yield
        for refusal in refusals:  # The module has caught it.
            raise refusal
