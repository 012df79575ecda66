"""A step from a folder. It owns its state, and walks the stages of the manifest on each call."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchweft.compat.private import below_autograd, disable_autocast
from torchweft.core.errors import SavedStepError
from torchweft.core.graph import strided_view
from torchweft.lowering.calls import with_strides
from torchweft.runtime.plan import openmp
from torchweft.saving import codec, library, operators
from torchweft.saving import folder as folders
from torchweft.saving.arguments import checked_number, checked_tensor, match_call
from torchweft.saving.entries import GENERATOR, SEED, Entry, Role
from torchweft.saving.groups import ParamGroup

# Of support/stages.h.
_MESSAGE_BYTES = 1024
_FAULTS = {1: IndexError, 2: RuntimeError}


class LoadedStep:
    """Called like the step that was saved. Its random numbers come from `generator`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        contents = folders.read(path := Path(folder).expanduser())
        self._manifest = manifest = contents.manifest
        self._files = contents.files
        self._entries = [*map(Entry.from_json, manifest["entries"])]
        self._arguments = codec.decode(manifest["arguments"])
        self._stages = [(s, s["call"] and operators.find(s["call"])) for s in manifest["stages"]]
        self._library = library.load(contents, path)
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
            call = _Call(self._entries, self._kept)
            written = self._pass_arguments(call, args, kwargs)
            call.native(self._library.weft_check, call.addresses)
            if self._manifest["draws"]:
                torch.randint(1 << 62, (), generator=self.generator, out=self._kept[SEED])
            threads = (ctypes.c_int64 * 3)(*openmp(), torch.get_num_threads())
            for number, (stage, op) in enumerate(self._stages):
                for n in stage["allocates"]:
                    call.put(n, self._entries[n].empty())
                call.native(self._library.weft_stage, number, call.addresses, threads)
                if op:
                    with self._drawing() if stage["call"]["may_draw"] else contextlib.nullcontext():
                        call.operator(op, stage["call"])
                for n in stage["frees"]:
                    call.tensors[n] = None
            for n, given in written.items():
                given.copy_(call.tensors[n])
            return call.resolved(self._manifest["result"])

    def _pass_arguments(self, call: _Call, args: Any, kwargs: Any) -> dict[int, Tensor]:
        """Gives those that the step writes. Kernels take their inputs to be apart."""
        tensors = {}
        for reference, given in match_call(self._arguments, args, kwargs):
            entry = self._entries[n := reference.content]
            if reference.tag == "number":
                call.put(n, entry.empty().fill_(checked_number(entry, given)))
            else:
                tensors[n] = checked_tensor(entry, given)
        written = {n: tensors[n] for n in self._manifest["written"] if tensors[n].numel()}
        for n, tensor in tensors.items():
            entry, is_state = self._entries[n], _storage(tensor) in self._storages
            others = (_storage(other) for m, other in tensors.items() if m != n)
            if n in written and (is_state or _storage(tensor) in others):
                raise ValueError(f"The step writes to {entry.name}, which shares its memory")
            is_lazy = tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()
            needs_copy = is_state or is_lazy or n in written or tensor.stride() != entry.strides
            call.put(n, entry.empty().copy_(tensor) if needs_copy else tensor)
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


class _Call:
    """The tensor and the address of each entry, during one call."""

    def __init__(self, entries: list[Entry], kept: list[Any]) -> None:
        self._entries, self.tensors = entries, kept.copy()
        self.addresses = (ctypes.c_void_p * len(kept))()
        self.addresses[:] = [None if tensor is None else tensor.data_ptr() for tensor in kept]
        self._message = ctypes.create_string_buffer(_MESSAGE_BYTES)

    def put(self, entry: int, tensor: Any) -> None:
        self.tensors[entry] = tensor
        self.addresses[entry] = None if tensor is None else tensor.data_ptr()

    def native(self, function: Any, *arguments: Any) -> None:
        if failure := function(*arguments, self._message):
            message = self._message.value.decode(errors="replace")
            if failure in _FAULTS:
                raise _FAULTS[failure](message)
            raise SavedStepError(f"The saved step cannot run: {message}.")

    def resolved(self, tree: Any) -> Any:
        tensors = self.tensors

        def window(w: Mapping[str, Any]) -> Tensor:
            return strided_view(tensors[w["entry"]], w["shape"], w["strides"], w["offset"])

        def number(entry: int) -> Any:
            return tensors[entry].item()

        return codec.decode(
            tree, {"tensor": tensors.__getitem__, "number": number, "window": window}
        )

    def operator(self, op: Any, call: Mapping[str, Any]) -> None:
        with below_autograd(), disable_autocast():
            args, kwargs = self.resolved(call["arguments"])
            results = tree_leaves(op(*args, **kwargs))
            for fate, result in zip(call["results"], results, strict=False):
                match fate:
                    case {"tensor": n}:
                        self.put(n, _conformed(result, self._entries[n], call["operator"]))
                    case {"opaque": n}:
                        self.tensors[n] = result
                    case {"number": n}:
                        self.tensors[n].fill_(result)


def _conformed(result: Tensor | None, entry: Entry, operator: str) -> Tensor:
    if result is None:  # Some backward operators are traced with results that nobody asked for.
        return entry.empty().zero_()
    if (result.shape, result.dtype, result.is_cpu) != (entry.shape, entry.dtype, True):
        raise SavedStepError(
            f"{operator} returned a {result.dtype} of shape {list(result.shape)}, but when the "
            f"step was saved it gave a {entry.dtype} of shape {list(entry.shape)}."
        )
    return with_strides(result.resolve_conj(), entry.strides)


def _first_value(entry: Entry, state: Mapping[str, Tensor]) -> Any:
    if entry.role is not Role.STATE:
        return entry.empty() if entry.role is Role.SCRATCH else None
    tensor, distinct = entry.empty(), tuple(slice(None if n else 1) for n in entry.strides)
    tensor[distinct].copy_(state[entry.name][distinct])
    return tensor


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
