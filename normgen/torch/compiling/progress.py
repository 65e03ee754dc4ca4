"""Shows how far the compilation of a graph has come, once that takes more than a few seconds."""

import logging
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

QUIET_SECONDS = 4.0
_TERMINAL_SECONDS, _LOG_SECONDS = 0.25, 5.0  # between two lines


class Progress:
    """A context for planning a graph's kernels. They go on compiling after it, and so does the display."""

    def __init__(self) -> None:
        self._kernels: set[Future[Any]] = set()
        self._planned = threading.Event()
        self.thread = threading.Thread(target=self._show, name="normgen-progress", daemon=True)

    def __enter__(self) -> "Progress":
        if logging.getLogger("normgen.torch").isEnabledFor(logging.WARNING):
            self.thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._planned.set()

    def add(self, kernels: Iterable[Future[Any]]) -> None:
        self._kernels.update(kernels)

    def _show(self) -> None:
        start, stream = time.monotonic(), sys.stderr
        is_terminal = stream is not None and stream.isatty()
        due, has_shown = start + QUIET_SECONDS, False
        while stream is not None and not stream.closed:
            is_planned, kernels, now = self._planned.is_set(), self._kernels.copy(), time.monotonic()
            done = sum(map(Future.done, kernels))
            is_over = is_planned and done == len(kernels)
            if has_shown if is_over else now >= due:
                total = f"{len(kernels)}" if is_planned else f"at least {len(kernels)}"
                line = f"normgen: compiled {done} of {total} kernels in {now - start:.0f} s"
                line = line if kernels else f"normgen: translating the graph for {now - start:.0f} s"
                stream.write(f"\r{line}\x1b[K" + "\n" * is_over if is_terminal else f"{line}\n")
                stream.flush()
                due, has_shown = now + (_TERMINAL_SECONDS if is_terminal else _LOG_SECONDS), True
            if is_over:
                return
            time.sleep(_TERMINAL_SECONDS)
