"""Whose code is running: the user's (libraries included), or that of Python, PyTorch and Weft."""

from __future__ import annotations

import functools
import sys
import sysconfig
import traceback
import warnings
from enum import Enum, auto
from pathlib import Path
from types import FrameType

import mpmath
import sympy
import torch

from torchweft.core.records import Remark

_FRAMEWORK = (
    *(f"{Path(package.__file__ or '').parent}/" for package in (torch, sympy, mpmath)),
    f"{Path(__file__).parents[1]}/",
)
_INSTALLED = "-packages/"


class Author(Enum):
    USER = auto()
    FRAMEWORK = auto()
    PYTHON = auto()


@functools.cache
def author_of_file(path: str) -> Author:
    if path.startswith(_FRAMEWORK):
        return Author.FRAMEWORK
    is_standard = path.startswith(sysconfig.get_path("stdlib")) and _INSTALLED not in path
    return Author.PYTHON if is_standard or path.startswith("<frozen") else Author.USER


def author_of_module(name: str | None) -> Author:
    package = (name or "").partition(".")[0]
    if package in ("torch", "sympy", "mpmath", "torchweft"):
        return Author.FRAMEWORK
    return Author.PYTHON if package in sys.stdlib_module_names - {"__main__"} else Author.USER


def is_users_own(path: str) -> bool:
    """Not that of an installed library."""
    return _INSTALLED not in path and author_of_file(path) is Author.USER


def caller(frame: FrameType | None, *passed_over: Author) -> FrameType | None:
    while frame and author_of_file(frame.f_code.co_filename) in passed_over:
        frame = frame.f_back
    return frame


def user_line(frame: FrameType | None) -> str:
    frame = caller(frame, Author.PYTHON, Author.FRAMEWORK)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "?"


def _own_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost that is not in an installed library either, if there is one."""
    own = frame = caller(frame, Author.PYTHON, Author.FRAMEWORK)
    while own and not is_users_own(own.f_code.co_filename):
        own = own.f_back
    return own or frame


def own_line(line: str) -> str:
    """`line`, unless it is in an installed library. Then, the user's line that is running."""
    return user_line(_own_frame(sys._getframe())) if _INSTALLED in line else line


def remark_here(text: str) -> Remark:
    """At the user's own line. The text also names the library that the line called, if any."""
    frame = sys._getframe()
    own, innermost = user_line(_own_frame(frame)), user_line(frame)
    inside = "" if own == innermost else f"in {innermost.rpartition(_INSTALLED)[2]}, "
    return Remark(own, inside + text)


def warn_user(message: str) -> None:
    frame, own, level = sys._getframe(), _own_frame(sys._getframe()), 1
    while frame.f_back and own and frame is not own:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def frames_of(error: BaseException | None) -> list[tuple[FrameType, int]]:
    """Each with its line number: those of its cause and then its own, the innermost first."""
    if error is None:
        return []
    return [*frames_of(error.__cause__), *reversed([*traceback.walk_tb(error.__traceback__)])]


def line_of_error(error: BaseException) -> str | None:
    places = ((frame.f_code.co_filename, number) for frame, number in frames_of(error))
    return next((f"{x}:{n}" for x, n in places if author_of_file(x) is Author.USER), None)
