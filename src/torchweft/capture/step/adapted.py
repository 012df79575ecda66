"""What Weft changes about a step's modules while the step runs, compiled or not."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torchweft.capture.step.precision import autocasting
from torchweft.core.options import Options


@contextlib.contextmanager
def adapted(owners: Sequence[Any], options: Options) -> Iterator[None]:
    with autocasting(owners, options.autocast_type):
        yield
