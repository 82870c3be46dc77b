"""Reading files, with errors that name the cause."""

import codecs
import hashlib
import json
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import ProfilerError, quoted

_MAX_JSON_BYTES = 1 << 30


def describe_os_error(error: OSError, path: object = None) -> str:
    place = path or error.filename
    cure = "Free some space" if error.errno in (28, 122) else "Check the path and its permissions"
    return f"{f'{place}: ' if place else ''}{error.strerror or error}. {cure}, then run it again."


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report the system's errors in a block as a failure to read this path."""
    try:
        yield
    except OSError as error:
        raise ProfilerError(f"cannot read {describe_os_error(error, path)}") from error


def mapped(path: Path) -> mmap.mmap:
    """Map a file to read. The mapping stays valid if the file is deleted or replaced."""
    with reading(path), path.open("rb") as file:
        if not file.read(1):
            raise ProfilerError(f"{path} is empty.")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_text(path: Path, limit_bytes: int) -> str:
    """Read UTF-8 or UTF-16 text, with or without a BOM. Anything else is read as Windows-1252."""
    with reading(path), path.open("rb") as file:
        data = file.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise ProfilerError(f"{path} is larger than the limit of {limit_bytes:,} bytes.")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def refuse_newer(what: str, version: object, known: int) -> None:
    if type(version) is int and version > known:
        raise ProfilerError(
            f"{what} has format version {version}, and this release reads up to {known}. "
            "Upgrade dispatch-profiler."
        )


def read_json(path: Path) -> Any:
    return parse_json(read_text(path, _MAX_JSON_BYTES), str(path))


def parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = (
            f"at {quoted(text[max(0, error.pos - 12) : error.pos + 12])}"
            if text.strip()
            else "it is empty"
        )
        cure = "JSON has no comments, and no comma before a closing bracket"
        raise ProfilerError(
            f"{name}, line {error.lineno}: not valid JSON: {error.msg}, {place}. {cure}."
        ) from None
    except (RecursionError, ValueError):
        raise ProfilerError(f"{name}: not valid JSON: it is too deep or too long.") from None
