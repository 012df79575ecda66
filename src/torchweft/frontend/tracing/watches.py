"""Notices writes to the tensors of a loop or a copied layer, whose nodes hold on to old values.

Eager's backward reads what a saved tensor holds by then. Autograd refuses most such writes, but
it cannot see one through `.data`.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from torchweft.compat.attributes import version_of
from torchweft.core.errors import Untraceable
from torchweft.frontend.tracing.recorder import Recorder


class Overwritten(Untraceable):
    """The calls must be traced one by one."""


class Watch:
    def __init__(self, recorder: Recorder, tensors: Iterable[Tensor]) -> None:
        watched = [(x, recorder.storages.of(recorder.fake_of(x))) for x in tensors]
        self._before = [(x, version_of(x), storage, storage.root) for x, storage in watched]

    def require_no_write(self) -> None:
        if any(storage.root is not root for _, _, storage, root in self._before):
            raise Overwritten("a tensor of a loop is written to before its steps are used")

    def require_no_hidden_write(self, *_: object) -> None:
        for tensor, version, storage, root in self._before:
            if storage.root is not root and version_of(tensor) == version:
                raise Overwritten("a tensor of a loop is written to through `.data`")

    def until_backward_of(self, results: Iterable[Tensor]) -> None:
        for result in (x for x in results if x.requires_grad):
            result.register_hook(self.require_no_hidden_write)
