"""Gathers the tensors of a call, and refuses any that the graph was not exported for."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor

from torchweft.compat import private
from torchweft.compat.attributes import children_of
from torchweft.compat.export import shares_storage
from torchweft.compat.pytree import tree_flatten
from torchweft.core.descriptors import Descriptor
from torchweft.core.graph import TensorType
from torchweft.core.symbolic import Values, all_of, evaluator
from torchweft.frontend.export.signature import GraphSignature, TensorSpec, flatten_call, name_of
from torchweft.frontend.tracing import subclasses
from torchweft.frontend.tracing.subclasses import Structure

_AGAIN = "Export the module again"
_DECLARED, _ASSUMED = "dynamic_shapes declared", "the graph is right only where"
_PLAIN = (Tensor, torch.nn.Parameter)


class CallChecker:
    def __init__(self, signature: GraphSignature) -> None:
        self._signature = signature
        self._keywords = signature.call_structure.child(1).context
        self._state = [
            (names, [*map(operator.attrgetter, names)]) for names in signature.names.values()
        ]
        self._kinds = [(x, kind) for x, spec in signature.inputs.items() for kind in spec.types]
        self._layouts = evaluator([(kind.shape, kind.strides) for _, kind in self._kinds])
        self._sources: dict[str, tuple[str, Any]] = {}
        """Where each symbol is read from: in the user's words, and among the plain tensors."""
        for method, field in (("size", "shape"), ("stride", "strides")):
            for n, (descriptor, kind) in enumerate(self._kinds):
                for dim, size in enumerate(getattr(kind, field)):
                    if isinstance(size, sympy.Symbol):
                        name = f"{name_of(descriptor)}.{method}({dim})"
                        self._sources.setdefault(size.name, (name, (n, method, dim)))
        self._conditions = [
            (fact, all_of([fact]), who)
            for facts, who in ((signature.limits, _DECLARED), (signature.guards, _ASSUMED))
            for fact in facts
        ]
        self._vetted: set[tuple[int, ...]] = set()

    def gather(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Tensor], Values]:
        """The tensors of `signature.inputs`, and the value of each symbol."""
        signature = self._signature
        self._check_submodules()
        tensors = [self._read(names, readers) for names, readers in self._state]
        sizes: Values = {}
        for descriptor, leaf in zip(signature.arguments, self._leaves(args, kwargs), strict=True):
            if descriptor in signature.inputs:
                tensors.append(leaf)
            else:
                self._check_constant(descriptor, leaf, sizes)
        for (descriptor, spec), tensor in zip(signature.inputs.items(), tensors, strict=True):
            _check_class(descriptor, spec, tensor)
        plain = [part for tensor in tensors for part in _parts(tensor)]
        for (descriptor, kind), part in zip(self._kinds, plain, strict=True):
            if (part.dtype, part.device, part.dim()) != (kind.dtype, kind.device, len(kind.shape)):
                self._refuse_type(descriptor, part, kind)
        for symbol, (_, (n, method, dim)) in self._sources.items():
            sizes.setdefault(symbol, getattr(plain[n], method)(dim))
        for (descriptor, kind), part, (shape, _) in zip(
            self._kinds, plain, self._layouts(sizes), strict=True
        ):
            if part.shape != shape:
                self._refuse_type(descriptor, part, kind)
        self._check_sizes(args, kwargs, sizes)
        return tensors, sizes

    def _check_sizes(self, args: Any, kwargs: Any, sizes: Values) -> None:
        for fact, holds, who in self._conditions:
            if not holds(sizes):
                self._refuse_sizes(fact, sizes, who)
        hints, holds_anyway = self._signature.hints, self._signature.holds_anyway
        small = [name for name, size in sizes.items() if size < 2 <= hints[name]]
        if small and (key := tuple(sizes.values())) not in self._vetted:
            if not (holds_anyway and holds_anyway(args, kwargs, sizes)):
                self._refuse_sizes(sympy.Symbol(small[0]) >= 2, sizes, _ASSUMED)
            self._vetted.add(key)

    def _refuse_sizes(self, fact: Any, sizes: Values, who: str) -> NoReturn:
        found = " and ".join(f"{self._in_words(s)} is {sizes[s.name]}" for s in fact.free_symbols)
        raise ValueError(f"{found}, but {who} {self._in_words(fact)}. {_AGAIN} for these sizes.")

    def laid_out(
        self, tensors: list[Tensor], sizes: Values, written: Collection[int]
    ) -> list[Tensor]:
        """The tensors, with a copy for each whose strides are not those of the graph."""
        layouts, result = iter(self._layouts(sizes)), []
        for descriptor, tensor in zip(self._signature.inputs, tensors, strict=True):
            for part in _parts(tensor):
                shape, strides = next(layouts)
                if part.stride() != strides or part.is_conj() or part.is_neg():
                    tensor = _with_layout(descriptor, tensor, part, shape, strides)
            result.append(tensor)
        copied = [n for n, tensor in enumerate(tensors) if result[n] is not tensor]
        for n in copied if written else ():
            for other in range(len(tensors)) if n in written else written:
                if other != n and shares_storage(tensors[n], tensors[other]):
                    self.refuse_overlap()
        return result

    def refuse_overlap(self) -> NoReturn:
        raise ValueError(
            "An input that the graph writes to shares memory with another. Pass a clone of one."
        ) from None

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        signature = self._signature
        if kwargs.keys() == set(self._keywords):
            kwargs = {name: kwargs[name] for name in self._keywords}
        leaves, structure = tree_flatten((list(args), kwargs))
        if structure != signature.call_structure:
            expected = [*map(name_of, signature.arguments)]
            found = [*map(name_of, flatten_call(args, kwargs)[0])]
            given = "them in other containers" if found == expected else ", ".join(found) or "none"
            raise TypeError(
                f"The graph was exported for the arguments {', '.join(expected)}, "
                f"but this call has {given}."
            )
        return leaves

    def _check_submodules(self) -> None:
        for path, (module, children, is_training) in self._signature.submodules.items():
            if children_of(module) != children:
                raise ValueError(
                    f"The layers of `{path or type(module).__name__}` changed. {_AGAIN}."
                )
            if module.training != is_training:
                raise ValueError(
                    f"{f'`{path}`' if path else 'The module'} was exported in "
                    f"{'train' if is_training else 'eval'}() mode, and is now in the other. "
                    "Export a graph for each mode."
                )

    def _read(self, names: Sequence[str], readers: Sequence[Any]) -> Tensor:
        tensor = readers[0](self._signature.module)
        for name, read in zip(names[1:], readers[1:], strict=True):
            if read(self._signature.module) is not tensor:
                raise ValueError(f"{name} is no longer tied to {names[0]}. {_AGAIN}.")
        return tensor

    def _check_constant(self, descriptor: Descriptor, leaf: Any, sizes: Values) -> None:
        constant = self._signature.constants[descriptor]
        if isinstance(constant, sympy.Symbol) and type(leaf) is int:
            constant = sizes.setdefault(constant.name, leaf)
        if type(leaf) is not type(constant) or repr(leaf) != repr(constant):
            raise ValueError(
                f"{name_of(descriptor)} is {leaf!r}, but the graph was exported for {constant!r}. "
                "To let a number vary, pass it as a tensor."
            )

    def _refuse_type(self, descriptor: Descriptor, part: Tensor, kind: TensorType) -> NoReturn:
        shape = (*map(self._in_words, kind.shape),)
        expected = TensorType(shape, (), kind.dtype, kind.device)
        is_resized = (part.dtype, part.device, part.dim()) == (kind.dtype, kind.device, len(shape))
        raise ValueError(
            f"{name_of(descriptor)} is {TensorType.of(part)} on {part.device}, but the graph was "
            f"exported for {expected} on {kind.device}. "
            + ("To let a size vary, name it in dynamic_shapes." if is_resized else f"{_AGAIN}.")
        )

    def _in_words(self, expr: Any) -> str:
        symbols = getattr(expr, "free_symbols", ())
        names = {s: sympy.Symbol(self._sources.get(s.name, [s.name])[0]) for s in symbols}
        if not names:
            return str(expr)
        with sympy.evaluate(False):
            return private.PythonPrinter().doprint(expr.xreplace(names))


def _parts(tensor: Tensor) -> Sequence[Tensor]:
    return (tensor,) if type(tensor) in _PLAIN else subclasses.parts(tensor)


def _check_class(descriptor: Descriptor, spec: TensorSpec, tensor: Any) -> None:
    kind = spec.structure.kind
    if not (Structure.of(tensor) == spec.structure if kind else type(tensor) in _PLAIN):
        raise TypeError(
            f"{name_of(descriptor)} is a {type(tensor).__name__}, but the graph was exported for a "
            f"{f'{kind.__name__} like the example' if kind else 'plain tensor'}."
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name_of(descriptor)} is sparse or nested. Make it dense.")


def _with_layout(
    descriptor: Descriptor, tensor: Tensor, part: Tensor, shape: Any, strides: Any
) -> Tensor:
    dims = zip(shape, part.stride(), strides, strict=True)
    if not (part.is_conj() or part.is_neg()) and (
        0 in shape or all(n == 1 or a == b for n, a, b in dims)
    ):
        return tensor
    copy = torch.empty_strided(shape, strides, dtype=part.dtype, device=part.device)
    is_dense = 0 not in strides and copy.untyped_storage().nbytes() == copy.nbytes
    if part is not tensor or not (is_dense or 0 in shape):
        raise ValueError(
            f"{name_of(descriptor)} has the strides {part.stride()}, but the graph was exported "
            f"for {strides}. {_AGAIN}."
        )
    return copy.copy_(tensor)
