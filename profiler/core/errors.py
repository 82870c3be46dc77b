"""Errors that the user can cure."""

import difflib
import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec


class ProfilerError(Exception):
    """Bad input or a missing requirement. The message names the cause and the cure."""

    exit_status = 2


def quoted(value: object, limit: int = 80) -> str:
    """Users' text, escaped and cut short enough for a message."""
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
    """Another library's exception on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}".removesuffix(": ")


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise ProfilerError(
                f"this needs {module}. Install the [{extra}] extra, or run: pip install {module}"
            )


@contextmanager
def error_context(name: object) -> Iterator[None]:
    """Say which file an error is about."""
    try:
        yield
    except ProfilerError as error:
        raise type(error)(f"{name}: {error}") from None


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def is_shortage(message: str) -> bool:
    """Whether a message says that the machine ran out of disk or memory."""
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EMFILE, errno.EAGAIN)
    words = (*map(os.strerror, codes), "MemoryError", "bad_alloc", "out of memory")
    return any(word.lower() in message.lower() for word in words)
