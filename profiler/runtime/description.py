"""model.json, which holds what must be known of a tuned model to call it and to profile it."""

from dataclasses import dataclass, field

from .decoding import decoded
from .errors import ProfilerError, quoted
from .files import refuse_newer

MODULE_FILE = "model.vmfb"
FORMAT_VERSION = 1
IN_PLACE_STEP = "main_with_caches_in_place"
"""A module that keeps its caches in place has this entry point, which only sessions call."""


@dataclass(frozen=True)
class DescribedTarget:
    """Of tuned JSON's `target`, only these fields decide where a build runs."""

    backend: str
    arch: str | None = None
    model: str = ""
    features: list[str] = field(default_factory=list)
    threads: int = 1
    vector_bytes: int = 0


@dataclass(frozen=True)
class DescribedInput:
    name: str
    shape: list[int | str]
    """A dynamic dimension is given by its name."""
    element: str


@dataclass(frozen=True)
class DescribedOutput:
    name: str
    shape: list[int | str | None]
    """A dynamic dimension has the name of the inputs' dimension that it equals, or else is None."""


@dataclass
class DescribedDispatch:
    operation: str | None = None
    config: dict[str, int | str] | None = None
    nodes: list[str] = field(default_factory=list)
    sizes: dict[str, list[tuple[int, list[str]]]] = field(default_factory=dict)
    """Each dynamic size is a polynomial, whose terms are a coefficient and dimensions' names.
    Under a key that ends in `//N` is one that later terms use, divided by N and rounded down."""


@dataclass(frozen=True)
class DescribedFile:
    size: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class DescribedBuild:
    """A build is the model compiled for one target."""

    target: DescribedTarget
    module: str = MODULE_FILE
    parameters: list[tuple[str, str]] = field(default_factory=list)
    """Each pair is a scope and a file, whose path may be relative to the folder."""
    read_only_inputs: dict[str, list[int]] = field(default_factory=dict)
    """An entry point may compute in the buffer of any input whose place is not listed here."""
    dispatches: dict[str, DescribedDispatch] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ModelDescription(DescribedBuild):
    """The top level of model.json describes the model, and also its first build."""

    format_version: int
    functions: dict[str, list[DescribedInput] | None]
    """Each entry point has a list of its inputs, or None if they are not known."""
    results: dict[str, list[str]] = field(default_factory=dict)
    """Each entry point has a list of the element types that it returns."""
    outputs: dict[str, list[DescribedOutput]] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    sums: dict[str, list[str | int]] = field(default_factory=dict)
    """Each of these dimensions is the sum of its terms, which are dimensions or numbers."""
    state: dict[str, str] = field(default_factory=dict)
    """Each input that is state, whatever its name, has the output that is its next value."""
    has_state: bool | None = None
    """A module with state has mutable globals. An older folder does not say."""
    other_builds: list[DescribedBuild] = field(default_factory=list)
    files: dict[str, DescribedFile] = field(default_factory=dict)
    """Every module and parameter file is recorded here, under the path that its build gives."""

    @property
    def builds(self) -> list[DescribedBuild]:
        return [self, *self.other_builds]


def default_output_name(place: int) -> str:
    return f"output{place}"


def parse_description(data: object) -> ModelDescription:
    if isinstance(data, dict):
        refuse_newer("it", data.get("format_version"), FORMAT_VERSION)
    description = decoded(ModelDescription, data)
    if "main" not in description.functions:
        raise ProfilerError("functions.main: field required.")
    for inputs in description.functions.values():
        for each in inputs or ():
            for size in each.shape:
                if isinstance(size, str) and size not in description.ranges:
                    raise ProfilerError(
                        f"the dimension {quoted(size)} of {each.name} has no range."
                    )
    return description
