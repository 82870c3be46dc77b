"""What every command gets: flags that come in groups, and --json."""

import dataclasses
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Annotated, Any

from typer import Option

_JSON = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, Option("--json", help="Print the results as JSON.")],
)


def as_command(function: Callable[..., None]) -> Callable[..., None]:
    """A parameter whose type is a dataclass stands for a flag for each of its fields."""
    parameters = inspect.signature(function).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)
    }

    @wraps(function)
    def command(*, as_json: bool, **values: Any) -> None:
        from ..toolchain.installation import check_versions
        from .console import json_output

        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        if function.__name__ != "doctor":  # It reports them itself.
            check_versions()
        with json_output() if as_json else nullcontext():
            function(**values)

    flat = [
        part.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for each in parameters
        for part in (
            inspect.signature(each.annotation).parameters.values()
            if each.name in groups
            else [each]
        )
    ]
    command.__signature__ = inspect.Signature([*flat, _JSON])  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in [*flat, _JSON]}
    return command
