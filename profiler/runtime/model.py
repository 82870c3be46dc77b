"""A tuned model as a Python object."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .description import module_files, read_description
from .elements import NUMPY_TYPES
from .errors import ProfilerError, error_context, unknown
from .gpu_process import GpuModule
from .inputs import checked, in_order
from .module import Module
from .placement import device_for


def load(output_dir: str | os.PathLike[str], *, device: str | None = None) -> "LoadedModel":
    """Load what `tune_model` wrote, as a callable on numpy arrays. It needs no compiler."""
    return LoadedModel(Path(output_dir), device)


class LoadedModel:
    """Calling it calls `main`, and each entry point is a method.

    Inputs are numpy arrays, by position or by name. One result comes back as an array, and
    several as a list.
    """

    def __init__(self, folder: Path, device: str | None = None) -> None:
        self._folder, self._description = folder, read_description(folder)
        with error_context(folder):
            options = device_for(self._description.target, device)
        files = module_files(folder, self._description)
        self._module = Module(files, options) if options.is_cpu else GpuModule(files, options)
        self._entries = {name: self._entry(name) for name in self._description.functions}

    @property
    def functions(self) -> dict[str, list[str]]:
        """List the names of each entry point's inputs."""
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
        description, module = self._description, self._module
        inputs = description.functions[name]

        def call(*arrays: Any, **named: Any) -> Any:
            with error_context(name):
                if inputs is not None:
                    ordered = in_order([each.name for each in inputs], arrays, named)
                    outputs = module.call(name, checked(inputs, description.ranges, ordered))
                elif named:
                    raise ProfilerError("its inputs have no names. Give them by position.")
                else:
                    outputs = module.call(name, list(map(np.asarray, arrays)))
            for place, element in enumerate(description.results.get(name, ())):
                if element.startswith("ui"):  # IREE's integers have no sign.
                    outputs[place] = outputs[place].view(NUMPY_TYPES[element])
            return outputs[0] if len(outputs) == 1 else outputs

        return call
