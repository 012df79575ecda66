"""Values in the kernel cache, under keys. A cache that cannot be used is only a miss."""

from __future__ import annotations

import json
import logging
import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sympy
import torch

from torchweft.caching.encoding import Decoder, Encoder, NoStableName
from torchweft.core.errors import ToolchainError
from torchweft.core.records import log
from torchweft.lowering.sizes import Sizes
from torchweft.runtime.cache import digest, digest_folder, open_cache
from torchweft.runtime.toolchain import compiler_identity

# Read now, since the files may change while the code that was imported runs on.
_WEFT = digest_folder(Path(__file__).parents[1])
_SWITCH = "TORCHWEFT_CACHE_PROGRAMS"
_MOST_VALUES = 8


class Key:
    """A digest of `value`, of what is known of its symbols, and of this process's software."""

    def __init__(self, value: Any, sizes: Sizes, encoder: Encoder) -> None:
        encoded = encoder(value)
        self.lines = [*map(str, encoder.lines)]
        self.facts = sizes.facts(x for x in encoder.expressions if x.is_Symbol)
        # The example's value of a float, such as a learning rate, matters only if a size has it.
        in_sizes = {s for x in encoder.expressions if x.is_integer for s in x.free_symbols}
        facts = [
            (*bounds, hint if symbol in in_sizes else hint is None)
            for symbol, (*bounds, hint) in self.facts.items()
        ]
        self._digest = digest(json.dumps([encoder.table, encoded, facts]), _surroundings())
        self._count = 0
        """Of the values that have been found not to fit."""

    def read(self, fits: Callable[[Any], bool] = bool) -> Any:
        """The first of its values that `fits`, or None. A key may have a few."""
        while self._count < _MOST_VALUES and (value := self._next_value()) is not None:
            if fits(value):
                return value
            self._count += 1
        return None

    def _next_value(self) -> Any:
        try:
            with open_cache() as cache:
                file = cache.find(digest(self._digest, self._count))
                data = file and file.read_bytes()
        except ToolchainError:
            return None
        if not data:
            return None
        table, more_lines, encoded = json.loads(zlib.decompress(data))
        try:
            return Decoder(table, self.lines + more_lines)(encoded)
        except Exception:  # It would otherwise fail in every process until the cache is cleared.
            log.warning("Weft cannot read a program from its cache", exc_info=True)
            return None

    def write(self, value: Any) -> None:
        """After a `read` that has found none."""
        if self._count == _MOST_VALUES:
            return
        try:
            encoded = (encoder := Encoder(self.lines))(value)
            more_lines = [*encoder.lines][len(self.lines) :]
            text = json.dumps([encoder.table, more_lines, encoded], separators=(",", ":"))
            with open_cache() as cache:
                key = digest(self._digest, self._count)
                cache.write(key, zlib.compress(text.encode(), 1), ".z")
        except (NoStableName, ToolchainError) as cause:
            log.info("A program is not cached: %s", cause)


def key_of(
    describe: Callable[[], Any], sizes: Sizes, encoder: Callable[[], Encoder] = Encoder
) -> Key | None:
    """None for what is not to be cached. Whoever logs each pass wants to see it run."""
    if (setting := os.environ.get(_SWITCH) or "1") not in ("0", "1"):
        raise ToolchainError(f"{_SWITCH} must be 0 or 1, not {setting!r}")
    if setting == "0" or log.isEnabledFor(logging.DEBUG):
        return None
    try:
        return Key(describe(), sizes, encoder())
    except NoStableName as cause:
        log.info("A program is not cached: %s", cause)
        return None


def _surroundings() -> tuple[Any, ...]:
    """All that the passes read of the process, apart from their arguments."""
    variables = (
        (name, value)
        for name, value in os.environ.items()
        if name.startswith("TORCHWEFT_") and not name.startswith("TORCHWEFT_CACHE_")
    )
    return (
        (_WEFT, sys.version, torch.__version__, torch.version.git_version, sympy.__version__),
        compiler_identity(),
        sorted(variables),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
    )
