"""model.json, which holds what must be known of a tuned model to call it and to profile it."""

from dataclasses import dataclass, field
from pathlib import Path

from .decoding import decoded
from .errors import ProfilerError, error_context, quoted
from .files import read_json, refuse_newer

DESCRIPTION_FILE, MODULE_FILE, CONFIGS_FILE = "model.json", "model.vmfb", "tuned.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class DescribedTarget:
    """The fields of tuned JSON's `target` that decide where a build can run."""

    backend: str
    arch: str | None = None
    model: str = ""
    features: list[str] = field(default_factory=list)
    threads: int = 1


@dataclass(frozen=True)
class DescribedTensor:
    name: str
    shape: list[int | str]
    """A dynamic dimension is given by its name."""
    element: str


@dataclass
class DescribedDispatch:
    operation: str | None = None
    config: dict[str, int | str] | None = None
    nodes: list[str] = field(default_factory=list)
    sizes: dict[str, list[tuple[int, list[str]]]] = field(default_factory=dict)
    """Each dynamic size of the operation is a sum of factors times the model's dimensions."""


@dataclass(frozen=True)
class ModelDescription:
    """The content of model.json. Later releases may add fields."""

    format_version: int
    target: DescribedTarget
    functions: dict[str, list[DescribedTensor] | None]
    """Each entry point has a list of its inputs, or None if they are not known."""
    results: dict[str, list[str]] = field(default_factory=dict)
    """Each entry point has a list of the element types that it returns."""
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    parameters: list[tuple[str, str]] = field(default_factory=list)
    """Each pair is a scope and a file, whose path may be relative to the folder."""
    dispatches: dict[str, DescribedDispatch] = field(default_factory=dict)


@dataclass(frozen=True)
class ModuleFiles:
    """A compiled module, and the files that it reads its weights from, each with its scope."""

    module: Path
    parameters: tuple[tuple[str, Path], ...] = ()


def read_description(folder: Path) -> ModelDescription:
    """Read a folder's model.json. An older folder has none, and only `main` is known of it."""
    path = folder / DESCRIPTION_FILE
    is_older = not path.exists() and (folder / CONFIGS_FILE).is_file()
    if not is_older and not path.is_file():
        raise ProfilerError(
            f"{folder} is not an output folder of tune-model: it has no {path.name}."
        )
    path = folder / CONFIGS_FILE if is_older else path
    data = read_json(path)
    with error_context(path):
        if isinstance(data, dict):
            refuse_newer("it", data.get("format_version"), FORMAT_VERSION)
            data = {**data, "functions": {"main": None}} if is_older else data
        description = decoded(ModelDescription, data)
        _check_dimensions(description)
    return description


def _check_dimensions(description: ModelDescription) -> None:
    for inputs in description.functions.values():
        for each in inputs or ():
            for size in each.shape:
                if isinstance(size, str) and size not in description.ranges:
                    raise ProfilerError(
                        f"the dimension {quoted(size)} of {each.name} has no range."
                    )


def module_files(folder: Path, description: ModelDescription) -> ModuleFiles:
    parameters = tuple((scope, folder.absolute() / path) for scope, path in description.parameters)
    for path in (folder / MODULE_FILE, *(path for _, path in parameters)):
        if not path.is_file():
            raise ProfilerError(f"{path} is missing, and {folder / DESCRIPTION_FILE} needs it.")
    return ModuleFiles(folder.absolute() / MODULE_FILE, parameters)
