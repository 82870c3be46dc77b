"""Errors that the user can cure."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ProfilerError(Exception):
    """Input was bad, or a requirement is missing. The message names the cause and the cure."""

    exit_status = 2


class RefusedCallError(ProfilerError):
    """A guard refused a call. The module still runs, but may have updated its state."""


def quoted(value: object, limit: int = 80) -> str:
    """Escape a user's text, and cut it short enough for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "…"


def unknown(what: str, given: object, known: Iterable[str]) -> ProfilerError:
    choices = list(known)
    near = difflib.get_close_matches(str(given)[:100].lower(), choices, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return ProfilerError(
        f"unknown {what} {quoted(given)}.{hint} Choose from: {', '.join(choices)}."
    )


def summary_of(error: BaseException) -> str:
    """Put another library's exception on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}".removesuffix(": ")


@contextmanager
def error_context(name: object) -> Iterator[None]:
    """Say which file an error is about."""
    try:
        yield
    except ProfilerError as error:
        raise type(error)(f"{name}: {error}") from None
