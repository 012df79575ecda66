"""A native check that Python containers and attributes still hold the very same objects."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchweft.runtime.plan import address_of
from torchweft.runtime.processor import host_processor
from torchweft.runtime.toolchain import build_library

_SIZE, _DICT_ENTRY, _ATTRIBUTE, _ITEM, _MEMBERS = range(5)
_PYTHON = """
    PyObject_Size PyDict_GetItemWithError PyObject_GetAttr PyObject_GetItem PyObject_GetIter
    PyIter_Next Py_DecRef PyErr_Clear PyErr_ExceptionMatches
"""


@functools.cache
def _native() -> tuple[Any, array[int], ctypes.CDLL]:
    library = build_library(
        ['#include "identity.c"'], [], Path(__file__).parent / "support", host_processor()
    )
    kind = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
    python = array("Q", (address_of(ctypes.pythonapi[name]) for name in _PYTHON.split()))
    python.append(id(Exception))
    return kind(address_of(library["weft_all_hold"])), python, library


class IdentityChecks:
    """Keeps every object that it is told of alive, so that an address stays one object's."""

    def __init__(self) -> None:
        self._table = array("Q")
        self._kept: list[Any] = []
        self._run, python, _ = _native()
        self._python = python.buffer_info()[0]

    def size(self, container: Any, length: int) -> None:
        self._kept.append(container)
        self._table.extend((_SIZE, id(container), 0, length))

    def members(self, container: Any, members: Sequence[Any]) -> None:
        """Its size is checked too."""
        addresses = array("Q", map(id, members))
        self.size(container, len(members))
        self._kept += (tuple(members), addresses)
        self._table.extend((_MEMBERS, id(container), 0, addresses.buffer_info()[0]))

    def value(self, holder: Any, key: Any, is_attribute: bool, expected: Any) -> None:
        kind = _ATTRIBUTE if is_attribute else _DICT_ENTRY if isinstance(holder, dict) else _ITEM
        self._kept += (holder, key, expected)
        self._table.extend((kind, id(holder), id(key), id(expected)))

    def hold(self) -> bool:
        address, length = self._table.buffer_info()
        return self._run(self._python, address, length // 4)
