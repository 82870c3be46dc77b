"""Reading users' JSON, and rewording pydantic's validation errors."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from ..runtime.files import parse_json as parse_json
from ..runtime.files import read_json as read_json
from .errors import ProfilerError

Checked = TypeVar("Checked", bound=BaseModel)


def validated(shape: type[Checked], data: object) -> Checked:
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part}]" if type(part) is int else f".{part}" for part in first["loc"])
        problem = "expected an object" if first["type"] == "model_type" else first["msg"].lower()
        raise ProfilerError(f"{place.lstrip('.') or 'the top level'}: {problem}.") from None
