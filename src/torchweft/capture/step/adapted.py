"""What Weft changes about a step's modules while the step runs, compiled or not."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torchweft.capture.step.distributed import Perform, data_parallel, perform_now
from torchweft.capture.step.precision import autocasting
from torchweft.core.options import Options


@contextlib.contextmanager
def adapted(
    owners: Sequence[Any], options: Options, perform: Perform = perform_now
) -> Iterator[None]:
    with autocasting(owners, options.autocast_type), data_parallel(owners, perform):
        yield
