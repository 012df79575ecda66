"""Numbers and places, written short."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Iterator

from torchweft.core.records import Gain

_LONGEST_PLACE = 44


def size(count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.1f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def gain(gain: Gain) -> Iterator[str]:
    if gain.step_seconds is None:
        return
    share = f"of which {gain.kernel_share:.0%} is in Weft's kernels"
    repaid = f"after {gain.repaid_at:,} steps" if gain.repaid_at else "never"
    if gain.speedup is None:
        yield f"step: {duration(gain.step_seconds)}, {share}; its time in eager is not known"
        return
    yield f"step: {duration(gain.step_seconds)}, {share}; compiling is repaid {repaid}"
    yield f"speed: {gain.speedup:.1f}x eager (rough: {gain.basis})"


def split(line: str) -> tuple[str, int]:
    """The file and the number, which is 0 where the line is not known."""
    path, _, number = line.rpartition(":")
    return (path, int(number)) if number.isdecimal() else (line, 0)


def place(line: str) -> str:
    """From the working folder or the package's, and without folders if that is still long."""
    short = re.sub(r".*-packages/", "", line).removeprefix(os.path.join(os.getcwd(), ""))
    return short if len(short) <= _LONGEST_PLACE else os.path.basename(short)


def code_at(line: str) -> str:
    return linecache.getline(*split(line)).strip()
