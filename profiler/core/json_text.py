"""JSON from users, and pydantic's complaints in our words."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from .errors import ProfilerError, quoted
from .files import read_text

Checked = TypeVar("Checked", bound=BaseModel)
_MAX_BYTES = 1 << 30


def read_json(path: Path) -> Any:
    return parse_json(read_text(path, _MAX_BYTES), str(path))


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


def validated(shape: type[Checked], data: object) -> Checked:
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part}]" if type(part) is int else f".{part}" for part in first["loc"])
        problem = "expected an object" if first["type"] == "model_type" else first["msg"].lower()
        raise ProfilerError(f"{place.lstrip('.') or 'the top level'}: {problem}.") from None
