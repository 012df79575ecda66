"""Makes symbols of the sizes that `dynamic_shapes`, in the format of `torch.export`, lets vary."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
from torch import Tensor
from torch.export import Dim

from torchweft.compat import private
from torchweft.compat.export import DerivedDim, DimHint, StaticDim
from torchweft.compat.pytree import TreeSpec, tree_flatten_with_path, tree_unflatten
from torchweft.core.symbolic import frozen


def new_size(shape_env: Any, example: int) -> Any:
    source = private.LocalSource(f"size{len(shape_env.backed_var_to_val)}")
    symbol = shape_env.create_symbol(example, source, private.DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=example, source=source)


def dims_by_leaf(forward: Callable[..., Any], structure: TreeSpec, spec: Any) -> list[Any]:
    """What `dynamic_shapes` says of each leaf of the arguments."""
    args, kwargs = tree_unflatten(range(structure.num_leaves), structure)
    given = inspect.signature(forward).bind(*args, **kwargs).arguments if spec else {}
    if isinstance(spec, Mapping):  # A keyword that `**kwargs` collects goes by its own name too.
        found = dict(_matched(kwargs | given, spec, "dynamic_shapes"))
    else:
        try:
            found = dict(_matched([*given.values()], spec or None, "dynamic_shapes"))
        except ValueError:  # It may list one by one what `*args` collects.
            found = dict(_matched([*args, *kwargs.values()], spec, "dynamic_shapes"))
    return [found.get(n) for n in range(structure.num_leaves)]


def _matched(places: Any, spec: Any, path: str) -> Iterator[tuple[int, Any]]:
    """`places` is a tree of the positions of leaves."""
    if spec is None:
        return
    if isinstance(places, int):
        yield places, spec
        return
    children = tree_flatten_with_path(places, is_leaf=lambda x: x is not places)[0]
    if isinstance(spec, Mapping):
        named = {getattr(k, "key", getattr(k, "name", None)): child for (k,), child in children}
        for key, inner in spec.items():
            if key not in named:
                raise ValueError(f"{path} names {key!r}, but there is only {list(named)}")
            yield from _matched(named[key], inner, f"{path}[{key!r}]")
    elif isinstance(spec, Sequence) and len(spec) == len(children):
        for n, ((_, child), inner) in enumerate(zip(children, spec, strict=True)):
            yield from _matched(child, inner, f"{path}[{n}]")
    else:
        raise ValueError(f"{path} must have an entry for each of {len(children)}, not {spec!r}")


class Shapes:
    def __init__(self, shape_env: Any) -> None:
        self._env = shape_env
        self._named: dict[str, Any] = {}
        self._examples: dict[str, int] = {}
        self._limits: list[Any] = []
        self._promised: list[tuple[str, Any]] = []

    def shape(self, example: Tensor, dims: Any, path: str) -> list[Any]:
        """The example's shape, with symbols where `dims` asks for them."""
        shape: list[Any] = list(example.shape)
        if not isinstance(dims, Mapping | Sequence):
            raise ValueError(f"dynamic_shapes must give {path} a dict or a list, not {dims!r}")
        for dim, kind in dims.items() if isinstance(dims, Mapping) else enumerate(dims):
            if not isinstance(dim, int) or not -len(shape) <= dim < len(shape):
                raise ValueError(f"dynamic_shapes names dimension {dim!r}, which {path} lacks")
            shape[dim] = self._size(example.shape[dim], kind, f"{path}.shape[{dim}]")
        return shape

    def _size(self, example: int, kind: Any, name: str) -> Any:
        kind = kind.value if isinstance(kind, StaticDim) else kind
        hint = kind.type.name if isinstance(kind, DimHint) else None
        if kind in (None, example) or hint == "STATIC" or (hint == "AUTO" and example < 2):
            return example
        if not isinstance(kind, Dim | DimHint):
            raise ValueError(f"{name} is {example}, but dynamic_shapes gives it {kind!r}")
        low, high = (x if isinstance(x, int) else None for x in (kind.min, kind.max))
        if (low and example < low) or (high is not None and example > high):
            raise ValueError(f"{name} is {example}, outside the range that dynamic_shapes gives")
        size = self._shared(example, kind, name) if hint is None else self._new(example)
        self._limits += [size >= low] if low else []
        self._limits += [size <= high] if high is not None else []
        self._promised += [(name, size)] if hint != "AUTO" else []
        return size

    def _new(self, example: int) -> Any:
        return new_size(self._env, max(example, 2))  # PyTorch would fix a size of 0 or 1.

    def _shared(self, example: int, kind: Any, name: str) -> Any:
        """A `Dim`, or `step * Dim + start`, is the same wherever it is used."""
        is_derived = isinstance(kind, DerivedDim)
        root = (kind.root if is_derived else kind).__name__
        start, step = (int(kind.fn(0)), int(kind.fn(1) - kind.fn(0))) if is_derived else (0, 1)
        known = self._examples.setdefault(root, (example - start) // step)
        if example != step * known + start:
            raise ValueError(f"{name} is {example}, which is not {kind.__name__} at {root}={known}")
        if root in self._named:
            return step * self._named[root] + start
        size = self._new(step * max(known, 2) + start)
        self._named[root] = (size - start) // step
        self._limits += [(size - start) % step == 0] if step > 1 else []
        return size

    def limits(self) -> list[Any]:
        """What was declared of the symbols. Only for after the trace."""
        for name, size in self._promised:
            if isinstance(frozen(size), int):
                raise ValueError(
                    f"dynamic_shapes lets {name} vary, but the module works only with "
                    f"{frozen(size)}, or makes a Python int of it. Leave it out, or use Dim.AUTO."
                )
        return [x for x in map(frozen, self._limits) if isinstance(x, sympy.Basic)]
