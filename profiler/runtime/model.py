"""A tuned model as a Python object."""

import os
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from .description import IN_PLACE_STEP, ModelDescription, default_output_name
from .elements import NUMPY_TYPES, Array, with_sign
from .errors import ProfilerError, error_context, unknown
from .folder import OutputFolder, read_folder
from .gpu_process import GpuModule, open_module
from .in_place import caches_in_place
from .inputs import TensorInfo, as_array, checked, in_order
from .module import Module, Traits
from .placement import best_build, device_for
from .session import ModelSession

# A load that overlaps the folder's replacement may see the files change twice.
_ATTEMPTS = 4


def load(
    output_dir: str | os.PathLike[str], *, device: str | None = None, threads: int | None = None
) -> "LoadedModel":
    """Load what `tune_model` wrote, as a callable on numpy arrays. It needs no compiler.

    On a CPU, `threads` defaults to the build's own count, or to the usable cores if they are fewer.
    """
    return LoadedModel(Path(output_dir), device, threads)


class EntryPoint:
    """An entry point is one public function of a loaded model."""

    def __init__(
        self, name: str, description: ModelDescription, module: Module | GpuModule
    ) -> None:
        self._name, self._module, self._description = name, module, description
        self._declared, self._ranges = description.functions[name], description.ranges
        self._elements = description.results.get(name, [])
        self.inputs = [
            TensorInfo(each.name, tuple(each.shape), NUMPY_TYPES.get(each.element))
            for each in self._declared or ()
        ]
        self.outputs = []
        pairs = zip_longest(self._elements, description.outputs.get(name, []))
        for place, (element, each) in enumerate(pairs):
            label, shape = (
                (each.name, tuple(each.shape)) if each else (default_output_name(place), None)
            )
            self.outputs.append(TensorInfo(label, shape, NUMPY_TYPES.get(element)))

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        outputs = self._call(arrays, named)
        return outputs[0] if len(outputs) == 1 else outputs

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Take the inputs by name, and return the outputs by name."""
        if not isinstance(feed, Mapping):
            raise ProfilerError(f"run takes a dict of inputs, not a {type(feed).__name__}.")
        outputs = self._call((), feed)
        names = [each.name for each in self.outputs]
        names += map(default_output_name, range(len(names), len(outputs)))
        return dict(zip(names, outputs, strict=False))

    def session(self, state: Mapping[str, str] | None = None) -> ModelSession:
        """Start a session, which feeds outputs back as the next call's inputs.

        `state` has the output for each such input. By default they are paired by name.
        """
        in_place = None
        if self._name == "main" and isinstance(self._module, Module) and self._module.is_on_cpu:
            in_place = caches_in_place(self._description, self._module.call)
        return ModelSession(self.run, self.inputs, self.outputs, self._description, state, in_place)

    def _call(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> list[Array]:
        with error_context(self._name):
            if self._declared is not None:
                ordered = in_order([each.name for each in self._declared], arrays, named)
                inputs = checked(self._declared, self._ranges, ordered)
            elif named:
                raise ProfilerError("its inputs have no names. Give them by position.")
            else:
                inputs = [as_array(str(place), each) for place, each in enumerate(arrays)]
            outputs = self._module.call(self._name, inputs)
        for place, element in enumerate(self._elements):
            outputs[place] = with_sign(outputs[place], element)
        return outputs


class LoadedModel:
    """Calling it calls `main`, and each entry point is a method. Any thread may call it.

    Inputs are numpy arrays, by position or by name. One result comes back as an array, and
    several as a list. `run`, `session`, `inputs` and `outputs` are those of `main`.
    """

    def __init__(self, folder: Path, device: str | None = None, threads: int | None = None) -> None:
        self._folder = folder
        self._entries = _open_current(folder, device, threads)
        main = self._entries["main"]
        self.run, self.inputs, self.outputs = main.run, main.inputs, main.outputs
        self.session = main.session
        # A module's own function of one of these names comes first.
        for name in self._entries.keys() & {"run", "session", "inputs", "outputs"}:
            setattr(self, name, self._entries[name])

    @property
    def functions(self) -> dict[str, list[str]]:
        """List the names of each entry point's inputs."""
        return {name: [each.name for each in entry.inputs] for name, entry in self._entries.items()}

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        return self._entries["main"](*arrays, **named)

    def __getattr__(self, name: str) -> EntryPoint:
        entries: dict[str, EntryPoint] = vars(self).get("_entries", {})
        if name not in entries:
            raise AttributeError(str(unknown("entry point", name, entries)))
        return entries[name]

    def __repr__(self) -> str:
        return f"<LoadedModel {self._folder}: {', '.join(self._entries)}>"


def _open_current(path: Path, device: str | None, threads: int | None) -> dict[str, EntryPoint]:
    """Open a folder's entry points, starting again if the folder is replaced meanwhile."""
    attempts = 1
    while True:
        before = _last_change(path)
        try:
            folder = read_folder(path)
            entries = _open(folder, device, threads)
            # An older folder records no digests, which would have shown a replacement.
            if not folder.description.files and _last_change(path) != before:
                raise ProfilerError(f"{path} keeps changing while it is loaded.")
            return entries
        except ProfilerError:
            if attempts == _ATTEMPTS or _last_change(path) == before:
                raise
            attempts += 1


def _last_change(path: Path) -> object:
    try:
        return path.stat().st_ctime_ns, sorted(os.listdir(path))
    except OSError:
        return None


def _open(folder: OutputFolder, device: str | None, threads: int | None) -> dict[str, EntryPoint]:
    description, build = folder.description, best_build(folder)
    with error_context(folder.path):
        options = device_for(build.target, device, threads)
    traits = Traits(description.has_state, build.read_only_inputs)
    module = open_module(folder.files_of(build), options, traits)
    names = [name for name in description.functions if name != IN_PLACE_STEP]
    return {name: EntryPoint(name, description, module) for name in names}
