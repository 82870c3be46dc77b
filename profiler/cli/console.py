"""Results go to stdout, and progress to stderr."""

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column

from ..core.errors import ProfilerError

_stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def note(text: str) -> None:
    _stderr.print(text)


_documents: list[dict[str, object]] = []


def record(**results: object) -> None:
    """Add to what --json prints."""
    for document in _documents:
        document.update(results)


def record_only(results: Mapping[str, object]) -> None:
    for document in _documents:
        document.clear()
    record(**results)


@contextmanager
def json_output() -> Iterator[None]:
    """Print what is recorded as one JSON object, and all else to stderr."""
    if _documents:
        yield
        return
    _documents.append({})
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (ProfilerError, OSError):
        _documents[0].clear()
        raise
    finally:
        if document := _documents.pop():
            print(json.dumps(document, indent=2, default=str))


def is_live() -> bool:
    return _stderr.is_terminal


def progress_bar(*, with_estimate: bool = True) -> Progress:
    estimate = (
        [TaskProgressColumn(), TimeRemainingColumn()] if with_estimate else [TimeElapsedColumn()]
    )
    return Progress(
        TextColumn(
            "{task.description}", markup=False, table_column=Column(max_width=40, no_wrap=True)
        ),
        BarColumn(bar_width=20),
        *estimate,
        console=_stderr,
        transient=True,
        # Redrawing takes a core's time, which kernels may be using.
        refresh_per_second=2,
        redirect_stdout=sys.stdout.isatty(),
        disable=not is_live(),
    )


def live_line(render: Callable[[], RenderableType]) -> Live:
    return Live(
        get_renderable=render,
        console=_stderr,
        transient=True,
        refresh_per_second=1,
        redirect_stdout=sys.stdout.isatty(),
    )


def _columns() -> int:
    """A file or a pipe gets each row on one line, for programs to read."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def print_lines(lines: Iterable[str]) -> None:
    """On a terminal, a line that is too long goes on under its last column."""
    for line in lines:
        start = re.match(r" *(\S.{0,19}  +)?", line)
        indent = " " * (start.end() if start else 0)
        wrapped = textwrap.wrap(
            line,
            _columns(),
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        print("\n".join(wrapped), flush=True)


def table_lines(
    header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1, width: int = sys.maxsize
) -> list[str]:
    """Lay out columns that are never cut short, with the first `left` aligned left.

    A column that is all "-" is dropped. If the table is wider than `width`, the widest of the
    left columns gets a line of its own above each row.
    """
    columns = [
        [(cell.ljust if place < left else cell.rjust)(max(map(len, column))) for cell in column]
        for place, column in enumerate(zip(header, *rows, strict=True))
    ]
    kept = [c for c in columns if {cell.strip() for cell in c[1:]} != {"-"}]
    lefts = [column for column in columns[:left] if column in kept]
    if sum(len(column[0]) + 2 for column in kept) - 2 <= width or not 0 < len(lefts) < len(kept):
        return ["  ".join(cells).rstrip() for cells in zip(*kept, strict=True)]
    apart = max(lefts, key=lambda column: len(column[0]))
    kept.remove(apart)
    return [
        line.rstrip()
        for above, *cells in zip(apart, *kept, strict=True)
        for line in (above, "  ".join(["", *cells]))
    ]


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    print_lines(table_lines(header, rows, left, _columns()))


def number(value: float | None, form: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"


def inconclusive(tuned_vs_stock: object) -> str:
    return (
        f"inconclusive: the best tuned build is {tuned_vs_stock} the best stock mode, so the "
        "winner is only the better estimate"
    )


def overrun(seconds: float, budget: float) -> str:
    if seconds <= budget + 0.05:
        return ""
    return f", an overrun of {seconds - budget:.1f} s on the budget of {budget:g} s"
