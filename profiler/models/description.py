"""model.json: what has to be known of a tuned model to call it and to profile it."""

from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path

from pydantic import BaseModel

from ..core.errors import ProfilerError, error_context
from ..core.files import refuse_newer
from ..core.json_text import read_json, validated
from ..core.sizes import Variable
from ..measure.kernel import Kernel
from ..operations.base import Operation
from ..results.tuned_json import TunedTarget
from .signature import Input, Sizes

DESCRIPTION_FILE, MODULE_FILE = "model.json", "model.vmfb"
FORMAT_VERSION = 1


class DescribedInput(BaseModel):
    name: str
    shape: list[int | str]
    """A dimension that is a range is its name."""
    element: str


class DescribedDispatch(BaseModel):
    operation: str | None = None
    config: dict[str, int | str] | None = None
    nodes: list[str] = []
    sizes: dict[str, list[tuple[int, list[str]]]] = {}
    """Each of the operation's ranges, as a sum of numbers times the model's dimensions."""


class ModelDescription(BaseModel):
    """Later releases may add fields."""

    format_version: int
    target: TunedTarget
    functions: dict[str, list[DescribedInput] | None]
    """None for an entry point whose inputs are not known."""
    results: dict[str, list[str]] = {}
    """Each entry point's element types."""
    ranges: dict[str, tuple[int, int]] = {}
    parameters: list[tuple[str, str]] = []
    """Each scope with a file, whose path may be relative to this folder."""
    dispatches: dict[str, DescribedDispatch] = {}

    def inputs(self, function: str) -> list[Input] | None:
        described = self.functions[function]
        if described is None:
            return None
        declared = [Input.declared(each.name, each.shape, each.element) for each in described]
        return Sizes(self.ranges).fix(declared, list(self.ranges))

    def kernel(self, folder: Path, function: str) -> Kernel:
        files = tuple((scope, folder.absolute() / path) for scope, path in self.parameters)
        for path in (folder / MODULE_FILE, *(path for _, path in files)):
            if not path.is_file():
                raise ProfilerError(f"{path} is missing, and {folder / DESCRIPTION_FILE} needs it.")
        return Kernel(folder.absolute() / MODULE_FILE, function, parameters=files)


def read_description(folder: Path) -> ModelDescription:
    """A folder from before model.json has `main`, whose inputs are not known."""
    path = folder / DESCRIPTION_FILE
    is_older = not path.exists() and (folder / "tuned.json").is_file()
    if not is_older and not path.is_file():
        raise ProfilerError(
            f"{folder} is not an output folder of tune-model: it has no {path.name}."
        )
    path = folder / "tuned.json" if is_older else path
    data = read_json(path)
    with error_context(path):
        if isinstance(data, dict):
            refuse_newer("it", data.get("format_version"), FORMAT_VERSION)
            data = {**data, "functions": {"main": None}} if is_older else data
        return validated(ModelDescription, data)


def described_inputs(inputs: Sequence[Input]) -> list[DescribedInput]:
    return [
        DescribedInput(
            name=each.name,
            shape=[
                s if isinstance(s, int) else name
                for s, name in zip(each.shape, each.dims, strict=True)
            ],
            element=each.element,
        )
        for each in inputs
    ]


def described_sizes(
    operation: Operation, ranges: Mapping[str, Variable]
) -> dict[str, list[tuple[int, list[str]]]]:
    names = {each: name for name, each in ranges.items()}
    return {
        field: [
            (size.offset, []),
            *((factor, [names[v] for v in term]) for term, factor in size.terms),
        ]
        for field, size in operation.ranges
    }


def operation_at(dispatch: DescribedDispatch, sizes: Mapping[str, int]) -> Operation | None:
    """None unless all its sizes are known."""
    operation = Operation.parse(dispatch.operation) if dispatch.operation else None
    if not operation or len(dispatch.sizes) < len(operation.ranges):
        return None
    own = {
        field: sum(factor * prod(sizes[name] for name in names) for factor, names in terms)
        for field, terms in dispatch.sizes.items()
    }
    return operation.at(own)
