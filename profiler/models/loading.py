"""A tuned model as a Python object. It needs IREE's runtime, and not its compiler."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.registry import runtime_for
from ..core.arrays import NUMPY_TYPES, Array
from ..core.errors import ProfilerError, error_context, unknown
from ..core.sizes import Variable
from ..results.tuned_json import target_of
from ..search.loading import module_caller
from .description import read_description
from .samples import fitted
from .signature import Input


class LoadedModel:
    """Calling it calls `main`, and each entry point is a method.

    Inputs are numpy arrays, by position or by name. One result comes back as an array, and
    several as a list.
    """

    def __init__(self, folder: Path, device: str | None = None) -> None:
        self._folder, self._description = folder, read_description(folder)
        with error_context(folder):
            self._run = module_caller(runtime_for(target_of(self._description.target), device))
        self._entries = {name: self._entry(name) for name in self._description.functions}

    @property
    def functions(self) -> dict[str, list[str]]:
        """The names of each entry point's inputs."""
        described = self._description.functions.items()
        return {name: [each.name for each in inputs or ()] for name, inputs in described}

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        return self._entries["main"](*arrays, **named)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        entries: dict[str, Callable[..., Any]] = vars(self).get("_entries", {})
        if name not in entries:
            raise AttributeError(str(unknown("entry point", name, entries)))
        return entries[name]

    def __repr__(self) -> str:
        return f"<LoadedModel {self._folder}: {', '.join(self._entries)}>"

    def _entry(self, name: str) -> Callable[..., Any]:
        inputs, kernel = (
            self._description.inputs(name),
            self._description.kernel(self._folder, name),
        )

        def call(*arrays: Any, **named: Any) -> Any:
            with error_context(name):
                outputs = self._run(kernel, _ordered(inputs, arrays, named))
            for place, element in enumerate(self._description.results.get(name, ())):
                if element.startswith("ui"):  # IREE's integers have no sign.
                    outputs[place] = outputs[place].view(NUMPY_TYPES[element])
            return outputs[0] if len(outputs) == 1 else outputs

        return call


def _ordered(
    inputs: Sequence[Input] | None, arrays: Sequence[Any], named: Mapping[str, Any]
) -> list[Array]:
    if inputs is None:
        if named:
            raise ProfilerError("its inputs have no names. Give them by position.")
        return list(map(np.asarray, arrays))
    names, sizes = [each.name for each in inputs], dict[Variable, int]()
    for name in named:
        if name not in names:
            raise unknown("input", name, names)
    if len(arrays) > len(names) or sorted(named) != sorted(names[len(arrays) :]):
        raise ProfilerError(f"it takes each of these once: {', '.join(names) or 'nothing'}.")
    given = [*arrays, *(named[name] for name in names[len(arrays) :])]
    return [
        fitted(each, np.asarray(array), sizes) for each, array in zip(inputs, given, strict=True)
    ]
