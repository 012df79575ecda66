"""Finds the user's line that a refusal is about."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from types import CodeType

from torchweft.frontend.origins import Author, author_of_file, line_that_names


def line_of_error(
    error: BaseException | None, codes: Sequence[CodeType], otherwise: str = "the step"
) -> str:
    """`codes` are the user's functions that ran, the step first."""
    line = None
    while error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if author_of_file(frame.filename) is Author.USER]
        line = f"{own[-1].filename}:{own[-1].lineno}" if own else line
        error = error.__cause__
    return line or (f"{codes[0].co_filename}:{codes[0].co_firstlineno}" if codes else otherwise)


def line_of_path(path: str, codes: Sequence[CodeType]) -> str:
    lines = (line_that_names(name, codes) for name in reversed(re.findall(r"[A-Za-z_]\w*", path)))
    return next(filter(None, lines), line_of_error(None, codes))


def is_users_own(error: Exception) -> bool:
    """Whether the step would have raised it uncompiled too."""
    origin = traceback.extract_tb(error.__traceback__)[-1].filename
    is_about_tracing = re.search("Sym|Fake|tensor subclass", str(error))
    return author_of_file(origin) is Author.USER and not is_about_tracing
