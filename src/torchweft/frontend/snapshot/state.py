"""The Python state that a step can reach, noted before any code can read or change it.

Code reaches an attribute or a global by naming it. So each time a function is about to run for the
first time, its names open more of the objects that are already known. Containers are open whole.
"""

from __future__ import annotations

import functools
import operator
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchweft.compat import attributes
from torchweft.core.errors import Untraceable
from torchweft.frontend.origins import Author, author_of_file, author_of_module

MOST_SLOTS = 1_000_000
MISSING = object()
ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
# Code that mentions one of these may reach an attribute that it does not name.
_REFLECTION = frozenset(("vars", "__dict__", "attrgetter"))
_ANY_NAME = "*any name*"
_OPAQUE = ("logging.", "threading.", "_thread.", "typing.", *attributes.OPERATOR_PACKAGES)
_TENSOR_ATTRIBUTES = ("requires_grad", "grad", *attributes.TENSOR_HOOKS)


def read_attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name, MISSING)
    except ValueError:  # An empty cell.
        return MISSING


def is_same(old: Any, new: Any) -> bool:
    """Whether a step could not tell the two apart."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    return issubclass(type(old), ATOMS) and repr(old) == repr(new)


@dataclass(eq=False)
class Slot:
    """A place that holds a value. `value` is the one that it held before the step."""

    holder: Any
    key: Any
    is_attribute: bool
    path: str
    value: Any
    owner: Any = None
    """Whose namespace the holder is. That of a class is written through the class."""

    @property
    def is_definition(self) -> bool:
        """Whether it is a global, or an attribute of a class."""
        is_global = type(self.holder) is dict and "__builtins__" in self.holder
        return is_global or isinstance(self.owner, type)

    def read(self) -> Any:
        if self.is_attribute:
            return read_attribute(self.holder, self.key)
        if isinstance(self.holder, list | deque):
            return self.holder[self.key] if self.key < len(self.holder) else MISSING
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, MISSING)  # A subclass may make entries up.
        return self.holder.get(self.key, MISSING)

    def write(self, value: Any) -> None:
        is_class = isinstance(self.owner, type)
        target, is_attribute = (
            self.owner if is_class else self.holder,
            is_class or self.is_attribute,
        )
        if value is MISSING:
            (delattr if is_attribute else operator.delitem)(target, self.key)
        else:
            (setattr if is_attribute else operator.setitem)(target, self.key, value)


@dataclass(eq=False)
class Members:
    """A container and what iterating over it gave. Of a namespace, only named members count."""

    container: Any
    path: str
    before: list[Any]
    owner: Any = None
    """Set for a namespace: the object or class, or the dictionary itself."""

    def added(self) -> list[Any]:
        known = set(self.before)
        return [name for name in self.container if name not in known]


class State:
    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.containers: list[Members] = []
        self.namespaces: list[Members] = []
        self.tensors: dict[int, tuple[Tensor, str]] = {}
        self.data: list[tuple[Tensor, str, Tensor | None]] = []
        """The tensors that need no gradient, each with the one that it has all the same."""
        self.arrays: list[tuple[Any, str, bytes]] = []
        self.caches: list[tuple[Any, int]] = []
        """Each `functools.cache`, and how many results it had computed."""
        self.optimizers: list[torch.optim.Optimizer] = []
        self.names: set[str] = set()
        self._reached: dict[int, Any] = {}
        self._unnamed: dict[str, list[Callable[[str], None]]] = defaultdict(list)
        self._globals: set[tuple[int, str]] = set()
        self._pending: list[tuple[Any, str]] = []

    def about_to_run(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self.learn_from(code, namespace)
        self._drain()

    def learn_from(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        is_users = author_of_file(code.co_filename) is Author.USER
        self._learn([*code.co_names, *(c for c in code.co_consts if is_users and type(c) is str)])
        if is_users and not _REFLECTION.isdisjoint(code.co_names):
            self._learn([_ANY_NAME])
        for name in code.co_names:
            is_watched = is_users or attributes.is_global_hooks(name)
            if is_watched and name in namespace and (id(namespace), name) not in self._globals:
                self._globals.add((id(namespace), name))
                self._slot(namespace, name, False, name)
        if is_users and id(namespace) not in self._reached:
            self._reached[id(namespace)] = namespace
            self.namespaces.append(Members(namespace, "", list(namespace), namespace))

    def reach(self, value: Any, path: str) -> None:
        self._pending.append((value, path))
        self._drain()

    def modules(self) -> list[torch.nn.Module]:
        return [m.owner for m in self.namespaces if isinstance(m.owner, torch.nn.Module)]

    def has_reached(self, value: Any) -> bool:
        return id(value) in self._reached

    def _drain(self) -> None:
        while self._pending:
            value, path = self._pending.pop()
            if isinstance(value, str):
                self._learn([value])  # It may be given to `getattr`.
            elif not isinstance(value, ATOMS) and id(value) not in self._reached:
                self._reached[id(value)] = value
                self._open(value, path)

    def _learn(self, names: list[str]) -> None:
        for name in names:
            self.names.add(name)
            for watch in self._unnamed.pop(name, ()):
                watch(name)

    def _slot(self, holder: Any, key: Any, is_attribute: bool, path: str) -> None:
        self._pending.append((self._note(holder, key, is_attribute, path).value, path))

    def _note(
        self, holder: Any, key: Any, is_attribute: bool, path: str, owner: Any = None
    ) -> Slot:
        if len(self.slots) >= MOST_SLOTS:
            raise Untraceable(f"the step can reach more than {MOST_SLOTS:,} values, through {path}")
        self.slots.append(slot := Slot(holder, key, is_attribute, path, None, owner))
        slot.value = slot.read()
        return slot

    def _open(self, value: Any, path: str) -> None:
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value, path
            can_learn = value.requires_grad or isinstance(value, torch.nn.Parameter)
            self.data += [] if can_learn else [(value, path, value.grad)]
            for name in _TENSOR_ATTRIBUTES if can_learn and value.is_leaf else ():
                self._slot(value, name, True, f"{path}.{name}")
            if vars(value):
                self._open_namespace(value, vars(value), path)
        elif isinstance(value, tuple | frozenset):
            self._pending += ((item, f"{path}[{n}]") for n, item in enumerate(value))
        elif isinstance(value, list | deque | set | dict):
            self._open_container(value, path)
        elif isinstance(value, types.FunctionType):
            self._open_function(value, path)
        elif isinstance(value, types.MethodType):
            self._pending += [(value.__self__, "self"), (value.__func__, path)]
        elif isinstance(value, types.BuiltinMethodType):
            self._pending.append((value.__self__, path))
        elif isinstance(value, functools.partial):
            self._pending += ((part, path) for part in (value.func, value.args, value.keywords))
        elif isinstance(value, property | staticmethod | classmethod):
            self._pending.append(
                (getattr(value, "fget", None) or getattr(value, "__func__", None), path)
            )
        elif isinstance(value, weakref.ref):
            self._pending.append((value(), path))
        elif isinstance(value, types.ModuleType | type):
            self._open_definitions(value, path)
        else:
            self._open_object(value, path)

    def _open_container(self, container: Any, path: str) -> None:
        self.containers.append(Members(container, path, list(container)))
        if isinstance(container, dict):
            for n, key in enumerate(list(container)):
                self._slot(container, key, False, _path_of_entry(path, key, n))
        elif not isinstance(container, set):
            for n in range(len(container)):
                self._slot(container, n, False, f"{path}[{n}]")

    def _open_function(self, function: types.FunctionType, path: str) -> None:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if author_of_file(function.__code__.co_filename) is not Author.USER:
                # A decorator's wrapper: what matters is the function inside.
                inner = read_attribute(cell, "cell_contents")
                self._pending += [(inner, name)] if callable(inner) else []
            elif id(cell) not in self._reached:
                self._reached[id(cell)] = cell
                self._slot(cell, "cell_contents", True, name)
        if author_of_file(function.__code__.co_filename) is Author.USER:
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self._slot(function, name, True, f"{path}.{name}")
            self._open_namespace(function, vars(function), path)

    def _open_definitions(self, value: types.ModuleType | type, path: str) -> None:
        name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
        if author_of_module(name) is Author.USER:
            self._open_namespace(value, vars(value), path)
        if isinstance(value, type):
            self._pending += ((base, base.__name__) for base in value.__bases__)

    def _open_object(self, value: Any, path: str) -> None:
        kind = type(value)
        if isinstance(value, Iterator) and not hasattr(value, "write"):
            raise Untraceable(
                f"the step can advance the iterator `{path}`. Pass its items as arguments"
            )
        if str(kind.__module__).startswith("numpy.random"):
            raise Untraceable("the step draws from NumPy's generator. Use PyTorch's random numbers")
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
            self.arrays.append((value, path, value.tobytes()))
            return
        if kind.__module__ == "functools" and hasattr(kind, "cache_info"):
            self.caches.append((value, value.cache_info().misses))
            self._pending.append((value.__wrapped__, path))
        if isinstance(value, torch.optim.Optimizer):
            self.optimizers.append(value)
        if f"{kind.__module__}.".startswith(_OPAQUE):
            return
        self._pending.append((kind, kind.__name__))
        if isinstance(namespace := getattr(value, "__dict__", None), dict):
            self._open_namespace(value, namespace, path)
        for base in kind.__mro__:
            for name in vars(base).get("__slots__", ()):
                if isinstance(vars(base).get(name), types.MemberDescriptorType):
                    self._slot(value, name, True, f"{path}.{name}")

    def _open_namespace(self, owner: Any, namespace: Any, path: str) -> None:
        if id(namespace) not in self._reached or isinstance(owner, type):
            self._reached[id(namespace)] = namespace
            self.namespaces.append(Members(namespace, f"{path}.", list(namespace), owner))

        # `setattr` can assign to an attribute of an instance under a name that no code spells.
        names, watched = list(namespace), set()
        noted = {
            name: self._note(namespace, name, False, f"{path}.{name}", owner)
            for name in (() if isinstance(owner, type | types.ModuleType) else names)
        }

        def watch(name: str) -> None:
            if name in watched or (id(namespace), name) in self._globals:
                return
            watched.add(name)
            if isinstance(owner, types.ModuleType):
                self._globals.add((id(namespace), name))
            slot = noted.get(name) or self._note(namespace, name, False, f"{path}.{name}", owner)
            self._pending.append((slot.value, slot.path))

        def watch_all(_: str) -> None:
            for name in names:
                if not name.endswith(attributes.FOR_CHECKPOINTS):
                    watch(name)

        for name in names:
            if name in self.names or _is_used_unnamed(owner, name, namespace[name]):
                watch(name)
            else:
                self._unnamed[name].append(watch)
        if isinstance(owner, torch.nn.Module):
            if _ANY_NAME in self.names:
                watch_all(_ANY_NAME)
            else:
                self._unnamed[_ANY_NAME].append(watch_all)


def _is_used_unnamed(owner: Any, name: str, value: Any) -> bool:
    if isinstance(owner, type):
        return name in ("__call__", "__getitem__", "forward", "backward")
    is_part = name.startswith("_") or isinstance(value, Tensor) or callable(value)
    return (
        isinstance(owner, torch.nn.Module)
        and is_part
        and not name.endswith(attributes.FOR_CHECKPOINTS)
    )


def _path_of_entry(path: str, key: Any, position: int) -> str:
    """As the user would write it."""
    if path.endswith(attributes.MODULE_PATHS) and isinstance(key, str):
        return path.rpartition(".")[0] + (f"[{key}]" if key.isdigit() else f".{key}")
    return f"{path}[{key!r}]" if isinstance(key, ATOMS) else f"{path}[{position}]"
