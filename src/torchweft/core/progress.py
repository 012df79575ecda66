"""Shows a terminal that a long compilation is still going. Anything else gets no output."""

from __future__ import annotations

import contextlib
import shutil
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm

QUIET_SECONDS = 2.0
_TICK_SECONDS = 0.25


class _Bar(tqdm):
    # tqdm's own would leave a thread running, and fix how `multiprocessing` starts processes.
    monitor_interval = 0
    _lock = threading.RLock()


@contextlib.contextmanager
def progress(describe: Callable[[], str]) -> Iterator[None]:
    """A thread redraws the line, because one stage may take most of the time."""
    is_over = threading.Event()

    def tick() -> None:
        while not is_over.wait(_TICK_SECONDS):
            bar.set_description_str(describe(), refresh=False)
            bar.update()

    columns, rows = shutil.get_terminal_size()  # tqdm draws nothing on one that reports no size.
    looks = {"ncols": columns - 1, "nrows": rows, "bar_format": "{elapsed} {desc}", "leave": False}
    with _Bar(disable=None, delay=QUIET_SECONDS, mininterval=0, **looks) as bar:
        if bar.disable:
            yield
            return
        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            is_over.set()
            ticker.join()
