"""A step from a folder. It owns its state, and checks the arguments of each call."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchweft.compat.attributes import is_zero_tensor
from torchweft.core.errors import SavedStepError, WrongResult
from torchweft.saving import codec, library, stages
from torchweft.saving import folder as folders
from torchweft.saving.arguments import checked_number, checked_tensor, match_call
from torchweft.saving.entries import GENERATOR, SEED, Entry, Role
from torchweft.saving.groups import ParamGroup


class LoadedStep:
    """Called like the step that was saved. Its random numbers come from `generator`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        contents = folders.read(path := Path(folder).expanduser())
        self._manifest = manifest = contents.manifest
        self._files = contents.files
        self._entries = [*map(Entry.from_json, manifest["entries"])]
        self._arguments = codec.decode(manifest["arguments"])
        this = weakref.proxy(self)  # A cycle would keep the state alive until a collection.
        plan = stages.plan_of(manifest["stages"], self._entries, lambda: this._drawing())
        self._library = library.load(contents, path)
        self._executable = stages.executable_for(plan, self._library)
        self._lock = threading.RLock()
        with torch.inference_mode(False):
            self._kept = [_first_value(entry, contents.state) for entry in self._entries]
        self._state = {n: e.name for n, e in enumerate(self._entries) if e.role is Role.STATE}
        self._storages = {_storage(self._kept[n]) for n in self._state}
        self._groups = tuple(
            ParamGroup(group, self._entries, self._kept)
            for group in codec.decode(manifest["param_groups"])
        )
        self.generator = torch.Generator("cpu").set_state(self._kept[GENERATOR])

    @property
    def param_groups(self) -> tuple[ParamGroup, ...]:
        """Those of each optimizer in turn. Assign to their items as to an optimizer's."""
        return self._groups

    def state_dict(self) -> dict[str, Tensor]:
        """The weights and buffers under the model's names. They share memory with the step."""
        return {name: self._kept[n].detach() for name, n in self._manifest["weights"].items()}

    def named_state(self) -> dict[str, Tensor]:
        """As `state_dict`, for all else too: moments, counts, and numbers that may vary."""
        return {name: self._kept[n].detach() for n, name in self._state.items() if n != GENERATOR}

    def save(self, folder: str | os.PathLike[str]) -> None:
        with self._lock:
            state = self.named_state() | {self._state[GENERATOR]: self.generator.get_state()}
            contents = folders.Contents(self._manifest, self._files, state)
            folders.write(contents, Path(folder).expanduser())

    def __reduce__(self) -> Any:
        raise TypeError("a loaded step is not copied or pickled. Save it, and load it again")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            tensors = self._kept.copy()
            written = self._pass_arguments(tensors, args, kwargs)
            addresses: Any = (ctypes.c_void_p * len(tensors))()
            addresses[:] = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
            stages.call_native(self._library.weft_check, addresses)
            if self._manifest["draws"]:
                torch.randint(1 << 62, (), generator=self.generator, out=self._kept[SEED])
            try:
                outputs, _ = self._executable.run(tensors, {}, None, addresses)
            except WrongResult as error:
                raise SavedStepError(
                    f"{error.found}, but when the step was saved it gave {error.expected}."
                ) from None
            for n, given in written.items():
                given.copy_(tensors[n])
            for view, output in zip(self._executable.plan.outputs, outputs, strict=True):
                tensors[view.buffer] = output
            readers = {"tensor": tensors.__getitem__, "number": lambda n: tensors[n].item()}
            return codec.decode(self._manifest["result"], readers)

    def _pass_arguments(self, table: list[Any], args: Any, kwargs: Any) -> dict[int, Tensor]:
        """Puts them in the table, apart in memory. Gives those that the step writes."""
        tensors = {}
        for reference, given in match_call(self._arguments, args, kwargs):
            entry = self._entries[n := reference.content]
            if reference.tag == "number":
                table[n] = entry.empty().fill_(checked_number(entry, given))
            else:
                tensors[n] = checked_tensor(entry, given)
        written = {n: tensors[n] for n in self._manifest["written"] if tensors[n].numel()}
        for n, tensor in tensors.items():
            entry, is_state = self._entries[n], _storage(tensor) in self._storages
            others = (_storage(other) for m, other in tensors.items() if m != n)
            if n in written and (is_state or _storage(tensor) in others):
                raise ValueError(f"The step writes to {entry.name}, which shares its memory")
            is_lazy = tensor.is_neg() or tensor.is_conj() or is_zero_tensor(tensor)
            needs_copy = is_state or is_lazy or n in written or tensor.stride() != entry.strides
            table[n] = entry.empty().copy_(tensor) if needs_copy else tensor
        return written

    @contextlib.contextmanager
    def _drawing(self) -> Iterator[None]:
        """PyTorch's operators know only the default generator, so ours takes its place."""
        before = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            yield
        finally:
            after = torch.get_rng_state()
            torch.set_rng_state(before)
            self.generator.set_state(after)


def _first_value(entry: Entry, state: Mapping[str, Tensor]) -> Any:
    if entry.role is not Role.STATE:
        return entry.empty() if entry.role is Role.SCRATCH else None
    tensor, distinct = entry.empty(), tuple(slice(None if n else 1) for n in entry.strides)
    tensor[distinct].copy_(state[entry.name][distinct])
    return tensor


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
