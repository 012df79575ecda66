"""All that a call can change, so that it can be made again and then leave no trace."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from types import FrameType
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchweft.compat import dynamo, private
from torchweft.compat.attributes import is_view, version_of
from torchweft.compat.pytree import tree_leaves
from torchweft.core.drivers import default_generators
from torchweft.core.errors import Untraceable
from torchweft.core.graph import is_plain
from torchweft.core.listening import listening
from torchweft.core.randomness import ForeignState
from torchweft.frontend.origins import Author, author_of_file
from torchweft.frontend.snapshot.changes import Changes, undo
from torchweft.frontend.snapshot.state import Slot, State
from torchweft.frontend.tracing import subclasses
from torchweft.frontend.tracing.recorder import tensors_in

_MACHINERY = (sympy.__path__[0], torch.fx.__path__[0])
"""What runs in these is part of a trace, and reaches nothing of the user's."""


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class _Kept:
    """A tensor, the memory that it had, and a copy of that."""

    def __init__(self, tensor: Tensor, name: str, copy: Tensor) -> None:
        self.tensor, self.name, self._copy = tensor, name, copy
        self._place, self._is_constant = tensor.data, not tensor.requires_grad
        self._version = None if tensor.is_inference() else version_of(tensor)
        self.before = tensor.new_empty(0).set_(
            copy.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    @property
    def _has_moved(self) -> bool:
        return not self.tensor.is_set_to(self._place)

    @property
    def _is_overwritten(self) -> bool:
        return not torch.equal(_bytes_of(self._place), self._copy)

    @property
    def has_changed(self) -> bool:
        return self._has_moved or self._is_overwritten

    def restore(self) -> None:
        if self._is_overwritten:
            _bytes_of(self._place)[: len(self._copy)].copy_(self._copy)
        if self._has_moved:
            self.tensor.data = self._place
        if self._is_constant and self.tensor.requires_grad and not is_view(self.tensor):
            self.tensor.detach_()  # A value that needs a gradient was written into it.
        if self._version is not None:  # A backward that is still to come checks it.
            private.set_versions((self.tensor,), (self._version,))


class Snapshot(State):
    """It learns what to keep, just in time, from a run of the call under `watching`."""

    def __init__(self, roots: Iterable[tuple[Any, str]]) -> None:
        super().__init__()
        self.kept: dict[str, _Kept] = {}
        self._copies = WeakIdKeyDictionary()
        self.foreign_generators = ForeignState()
        self._rewinds: list[Callable[[], Any]] = [self.foreign_generators.restore]
        for value, path in [*((x, "") for x in default_generators()), *roots]:
            self.reach(value, path)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _Operands(self), self.following_code():
            yield

    @contextlib.contextmanager
    def following_code(
        self,
        listener: Callable[..., None] = lambda *_: None,
        globals_of: Callable[[FrameType], dict[str, Any]] = attrgetter("f_globals"),
    ) -> Iterator[None]:
        """Keeps what each function names, before it runs. `listener` hears the calls too."""
        seen, failures = set(), list[Untraceable]()

        def hear(frame: FrameType, event: str, value: Any) -> None:
            if frame.f_code.co_filename.startswith(_MACHINERY):
                return
            if event == "call" and (key := (frame.f_code, id(globals_of(frame)))) not in seen:
                seen.add(key)
                try:
                    with private.disable_functions():
                        self.about_to_run(frame.f_code, globals_of(frame))
                except Untraceable as failure:
                    failures.append(failure)
                    # Any other frame may be one that removes a mode.
                    if author_of_file(frame.f_code.co_filename) is Author.USER:
                        raise
            listener(frame, event, value)

        with listening(hear):
            yield
        for failure in failures:
            raise failure

    def holds(self, tensor: Tensor) -> bool:
        """Whether its memory is kept, and it can get no gradient of its own."""
        is_trained = tensor.requires_grad and not is_view(tensor) and tensor.is_leaf
        return tensor.untyped_storage() in self._copies and not is_trained

    def changed(self) -> dict[str, Tensor]:
        """Copies, made under the caller's modes so that a float64 twin is copied too."""
        with private.disable_dispatch_modes():
            changed = [kept for kept in self.kept.values() if kept.has_changed]
        return {kept.name: kept.tensor.detach().clone() for kept in changed}

    def rewind(self) -> dict[str, Tensor]:
        """Restores everything. Gives the tensors that had been assigned, by name."""
        return {
            slot.path + (f"[{n}]" if tensor is not value else ""): tensor
            for slot, value in self.undo({}).assignments
            for n, tensor in enumerate(tensors_in(value))
        }

    def undo(self, proxies: Mapping[Slot, Any]) -> Changes:
        """As `rewind`. `proxies` are what some slots were given in place of their values."""
        # Dynamo keeps its compiled code among the user's globals.
        self.namespaces = [x for x in self.namespaces if "__builtins__" not in x.container]
        changes = undo(self, proxies)
        for kept in self.kept.values():
            kept.restore()
        for rewind in self._rewinds:
            rewind()
        return changes

    def _open(self, value: Any, path: str) -> None:
        is_compiler = str(type(value).__module__).startswith(("torchweft.", dynamo.PACKAGE))
        if isinstance(value, torch.Generator):
            self._rewinds.append(functools.partial(value.set_state, value.get_state()))
        elif torch.nn.parameter.is_lazy(value):
            raise Untraceable(f"`{path}` is not initialised yet. Call the module once first")
        elif isinstance(value, torch.nn.Module) or not is_compiler:
            if isinstance(value, Tensor):
                path = path if path not in self.kept else f"{path} ({len(self.kept)})"
                self._keep(value, path)
            super()._open(value, path)

    def _keep(self, tensor: Tensor, path: str) -> None:
        with private.disable_dispatch_modes(), torch.no_grad():
            for n, part in enumerate(subclasses.parts(tensor)):
                if is_plain(part) and not part.is_meta:
                    storage, name = part.untyped_storage(), f"{path} (part {n})" if n else path
                    if storage not in self._copies:
                        self._copies[storage] = _bytes_of(part).clone()
                    self.kept[name] = _Kept(part, name, self._copies[storage])


class _Operands(private.DispatchMode):
    """Shows the snapshot the tensors and generators that the call did not make itself."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot, self._made = snapshot, WeakIdKeyDictionary()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, older = kwargs or {}, []
        for x in () if op is torch.ops.aten.lift_fresh.default else tree_leaves((args, kwargs)):
            if isinstance(x, torch.Generator):
                self._snapshot.reach(x, "a generator")
            elif isinstance(x, Tensor) and is_plain(x) and x.untyped_storage() not in self._made:
                older.append(x.untyped_storage())
                if not self._snapshot.holds(x):
                    self._snapshot.reach(x, "a tensor")
        result = op(*args, **kwargs)
        for x in filter(is_plain, tensors_in(result)):
            if not any(x.untyped_storage() is storage for storage in older):
                self._made[x.untyped_storage()] = None
        return result
