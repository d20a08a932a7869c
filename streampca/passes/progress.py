"""Progress over all the passes of a call, in rows."""

import sys
import threading
from collections.abc import Callable
from typing import Any


class Progress:
    """`total` is None or an estimate. `done / total` never falls, and ends at 1."""

    def __init__(
        self, wanted: bool | Callable[[int, Any], object] | None, total: float | None
    ) -> None:
        self._lock = threading.Lock()
        self._done, self._total = 0.0, total
        self._last: tuple[int, int | None] = 0, None
        self._bar: Any = None
        self._report = wanted if callable(wanted) else None
        notebook = "ipykernel" in sys.modules
        watched = wanted is None and (notebook or getattr(sys.stderr, "isatty", bool)())
        if wanted is True or watched:
            from tqdm.auto import tqdm

            # Unless it was asked for, a bar appears only for a call that takes a while.
            self._bar = tqdm(
                total=total, unit=" rows", unit_scale=True, delay=0.5 * watched, leave=not watched
            )
            self._report = self._draw

    def _draw(self, done: int, total: int | None) -> None:
        self._bar.total = total
        self._bar.update(done - self._bar.n)

    def expect(self, rows: float) -> None:
        """A pass of this many rows begins."""
        if self._total is not None:
            self._total = max(self._total, self._done + rows)

    def advance(self, rows: float) -> None:
        if self._report:
            with self._lock:
                self._done += rows
                total = None if self._total is None else round(max(self._total, self._done))
                done, (last_done, last_total) = round(self._done), self._last
                if total and last_done and last_total:  # an extra pass holds the fraction
                    total = min(total, done * last_total // last_done)
                self._last = done, total
                self._report(*self._last)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._report and kind is None and self._last[0] != self._last[1]:
            self._report(round(self._done), round(self._done))
        if self._bar is not None:
            self._bar.close()
