"""Turning parsed JSON into dataclasses by their annotations. The runtime has no pydantic."""

from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

from .errors import ProfilerError

Record = TypeVar("Record")
_NAMES = {int: "a whole number", str: "text", bool: "true or false", list: "a list"}
_NAMES |= {dict: "an object", NoneType: "null"}


def decoded(record: type[Record], data: object) -> Record:
    """Build a dataclass from JSON data. Keys that it does not have are ignored."""
    return cast(Record, _value(record, data, ""))


def _value(annotation: Any, data: Any, place: str) -> Any:
    kind, arguments = get_origin(annotation), get_args(annotation)
    options = arguments if kind is UnionType else (annotation,)
    matching = [option for option in options if _json_type(option) is type(data)]
    if not matching:
        raise _refusal(place, "expected " + " or ".join(_NAMES[_json_type(o)] for o in options))
    if kind is UnionType:
        return _value(matching[0], data, place)
    if is_dataclass(annotation):
        return _record(annotation, data, place)
    if kind is dict:
        return {key: _value(arguments[1], item, f"{place}.{key}") for key, item in data.items()}
    if kind is list:
        return [_value(arguments[0], item, f"{place}[{i}]") for i, item in enumerate(data)]
    if kind is tuple:
        if len(data) != len(arguments):
            raise _refusal(place, f"expected a list of {len(arguments)}")
        return tuple(_value(arguments[i], item, f"{place}[{i}]") for i, item in enumerate(data))
    return data


def _record(record: Any, data: dict[str, object], place: str) -> Any:
    values = {}
    for field in fields(record):
        if field.name in data:
            values[field.name] = _value(field.type, data[field.name], f"{place}.{field.name}")
        elif field.default is MISSING and field.default_factory is MISSING:
            raise _refusal(f"{place}.{field.name}", "field required")
    return record(**values)


def _json_type(annotation: Any) -> Any:
    kind = get_origin(annotation) or annotation
    if is_dataclass(kind):
        return dict
    return list if kind is tuple else kind


def _refusal(place: str, problem: str) -> ProfilerError:
    return ProfilerError(f"{place.lstrip('.') or 'the top level'}: {problem}.")
