"""A search's trials, best time and time left: a live line on a terminal, plain lines in a log."""

import time
from typing import Self

from rich.live import Live
from rich.text import Text

from ..search.search import SearchProgress
from .console import is_live, live_line, note

_LOG_EVERY_SECONDS = 5


class SearchDisplay:
    def __init__(self) -> None:
        self._progress: SearchProgress | None = None
        self._step, self._step_began = "", 0.0
        self._logged = time.monotonic() - _LOG_EVERY_SECONDS
        self._live: Live | None = live_line(self._line) if is_live() else None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def step(self, text: str) -> None:
        """Say what is done between searches."""
        self._progress, self._step, self._step_began = None, text, time.monotonic()
        if not self._live:
            note(text)

    def show(self, progress: SearchProgress) -> None:
        self._progress = progress
        if (
            not self._live
            and progress.trials
            and time.monotonic() - self._logged >= _LOG_EVERY_SECONDS
        ):
            self._logged = time.monotonic()
            note(self._line().plain.replace("\n ", ":"))

    def _line(self) -> Text:
        progress = self._progress
        if progress is None:
            return Text(self._step and f"{self._step}… {time.monotonic() - self._step_began:.0f} s")
        operation, seconds = progress.operation, progress.best_seconds
        best = (
            f"{seconds * 1e3:.4f} ms ({operation.gflops(seconds):.1f} GFLOP/s)" if seconds else "-"
        )
        left = max(0, progress.deadline - time.monotonic())
        return Text(
            f"{operation.name}\n  {progress.trials} trials, best {best}, {left:.0f} s left",
            no_wrap=True,
            overflow="ellipsis",
        )
