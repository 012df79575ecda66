"""`launch.c`, with Python functions in the place of the nests."""

import ctypes
from array import array
from types import SimpleNamespace

import numpy as np
import torch

import torchweft as weft
from torchweft.targets.cpu import launch
from torchweft.targets.cpu.tables import ARENA, Tables
from torchweft.targets.cpu.tiling import Tiling

Nest = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


def test_a_task_without_rows_only_starts_its_partial_results(monkeypatch):
    """A sum over all rows would read scratch that the task never wrote."""
    runs, find = [], launch.entry_point
    monkeypatch.setattr(launch, "entry_point", lambda x: runs.append(find(x)) or runs[-1])
    weft.compile(torch.sin)(torch.ones(3))

    calls = []
    nests = {name: Nest(lambda *_, name=name: calls.append(name)) for name in ("sum", "partial")}
    tiling = Tiling(1, 1, task_rows=1, tile_rows=1, tile_columns=1, row_tasks=2, threads=1)
    steps = [(0, 1, 0, 1, 0, 0), (1, 1, 1, 1, 0, 0)]
    arguments = [(ARENA, 64, 0, per_task, 0, 0, 0) for per_task in (0, 8)]
    kernels = [(*tiling, 0, len(steps), 1, 1)]
    tables = Tables((1, 0, 0), [*nests], *map(np.array, (kernels, steps, arguments)), 128)
    native, arena = launch.NativeTables(tables, SimpleNamespace(**nests)), torch.zeros(32)
    bases = array("q", [0] * ARENA + [arena.data_ptr()])
    assert runs[0](native.address, bases.tobytes(), 0, 1) == 0
    assert calls == ["sum", "partial", "partial"]
