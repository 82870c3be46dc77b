"""Reading tuned JSON."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from ..backends.registry import backend_of
from ..core.config import DEFAULT_CONFIG, Config
from ..core.errors import ProfilerError, quoted
from ..core.files import read_text, refuse_newer
from ..core.operation import Operation
from ..core.target import Target
from .export import FORMAT_VERSION

Shape = TypeVar("Shape", bound=BaseModel)
_MAX_BYTES = 1 << 30


class TunedConfig(BaseModel):
    """A config and what was measured of it."""

    config: dict[str, int | str] = Field(description="`recipe` and its knobs.")
    verified: bool
    runtime_ms: float = Field(gt=0, allow_inf_nan=False)
    gflops: float | None = None
    speedup_vs_default: float | None = Field(None, gt=0, allow_inf_nan=False)
    compile_flags: list[str] = []


class TunedEntry(TunedConfig):
    """An operation's winner."""

    operation: str
    function: str = "main"
    mlir: str = ""
    alternatives: list[TunedConfig] = Field([], description="The best of each other form.")


class TunedTarget(BaseModel):
    backend: str
    arch: str | None = None
    model: str = ""
    features: list[str] = []
    threads: int = 1


class TunedDocument(BaseModel):
    """The winners of a run of dispatch-profiler. Later releases may add fields."""

    format_version: int
    iree_version: str = ""
    target: TunedTarget
    entries: list[TunedEntry]


@dataclass(frozen=True)
class Timed:
    config: Config
    runtime_ms: float


@dataclass(frozen=True)
class Entry:
    operation: Operation
    options: tuple[Timed, ...]
    """Only verified ones."""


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


def validated(shape: type[Shape], data: object) -> Shape:
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part}]" if type(part) is int else f".{part}" for part in first["loc"])
        problem = "expected an object" if first["type"] == "model_type" else first["msg"].lower()
        raise ProfilerError(f"{place.lstrip('.') or 'the top level'}: {problem}.") from None


def parse_tuned(data: object) -> tuple[Target, list[Entry]]:
    if isinstance(data, dict):
        refuse_newer("it", data.get("format_version"), FORMAT_VERSION)
    document = validated(TunedDocument, data)
    return _target(document.target), [_entry(each) for each in document.entries]


def parse_entry(data: Mapping[str, Any]) -> Entry:
    return _entry(validated(TunedEntry, data))


def _target(stated: TunedTarget) -> Target:
    backend = backend_of(Target(stated.backend, ""))
    target = backend.target(stated.arch, stated.threads, 0)
    if stated.model:
        backend.check_compilable(
            Target(target.backend, target.arch, stated.model, tuple(stated.features))
        )
    return target


def _config(knobs: Mapping[str, int | str]) -> Config:
    texts = {knob: str(value).strip().lower() for knob, value in knobs.items()}
    return Config.from_dict(
        {k: int(v) if re.fullmatch("[0-9]{1,9}", v) else v for k, v in texts.items()}
    )


def _entry(stated: TunedEntry) -> Entry:
    options = {}
    if stated.speedup_vs_default and stated.verified:
        options[DEFAULT_CONFIG] = stated.runtime_ms * stated.speedup_vs_default
    for each in (stated, *stated.alternatives):
        if not isinstance(each.config.get("recipe"), str):
            raise ProfilerError(f"a config of {stated.operation} has no recipe.")
        if each.verified:
            # The winner was raced, so a luckier sample of another is not to unseat it.
            floor = stated.runtime_ms * (1 if each is stated else 1.001)
            options.setdefault(_config(each.config), max(each.runtime_ms, floor))
    return Entry(Operation.parse(stated.operation), tuple(Timed(*item) for item in options.items()))
