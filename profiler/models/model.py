"""A model in MLIR, from any of the forms that users have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..core.arrays import Array
from ..core.errors import ProfilerError, quoted, unknown
from ..core.files import describe_os_error
from ..runtime.description import default_output_name
from .graph.ir import node_names
from .signature import Input

MAIN = "main"
_FORMATS = {".onnx": "onnx", ".pt2": "torch"}
_CHECKPOINTS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
Parameters = tuple[tuple[str, Path], ...]
"""Each pair is a scope and a file of its weights."""


@dataclass(frozen=True)
class Model:
    name: str
    """Messages call the model by this name."""
    path: Path
    """The file holds MLIR, in any dialect that IREE takes."""
    inputs: list[Input] = field(default_factory=list)
    """These are the inputs of `main`."""
    examples: list[Array] = field(default_factory=list)
    """These sample inputs came with the model."""
    keeps_user_mlir: bool = False
    """`annotate` changes a user's own MLIR no more than its configs need."""
    parameters: Parameters = ()
    alias: str = ""
    """`main` also keeps this name, which it had in the source."""
    others: Mapping[str, list[Input] | None] = field(default_factory=dict)
    """Each other entry point has its inputs here, if those are known."""
    node_types: Mapping[str, str] = field(default_factory=dict)
    """Each node of the source has its op type here, by name."""
    files: tuple[Path, ...] = ()
    """The model was also read from these files."""
    results: Mapping[str, list[str]] = field(default_factory=dict)
    """Each entry point has its results' element types here, with the signs that IREE drops."""
    outputs: Mapping[str, int] = field(default_factory=dict)
    """Each output of `main` has its name, and its place among all that the source has."""
    state: Mapping[str, str] = field(default_factory=dict)
    """Each input that is state, whatever its name, has the output that is its next value."""
    cuts: int = 0
    """So many of the last results of `main` are for the check alone."""

    @property
    def named_examples(self) -> dict[str, Array]:
        return {each.name: array for each, array in zip(self.inputs, self.examples, strict=False)}

    @property
    def entries(self) -> dict[str, list[Input]]:
        return {MAIN: self.inputs} | {k: v for k, v in self.others.items() if v is not None}


def chosen_outputs(names: Sequence[str], wanted: Sequence[str]) -> dict[str, int]:
    """Return the wanted outputs with their places, or else all. A name may be missing or taken.

    A wanted name that ends in * stands for all that start so.
    """
    places: dict[str, int] = {}
    for place, name in enumerate(names):
        while not name or name in places:
            name = f"{name}_{place}" if name else default_output_name(place)
        places[name] = place
    chosen = []
    for pattern in wanted:
        is_prefix = pattern.endswith("*") and pattern not in places
        found = [n for n in places if (n.startswith(pattern[:-1]) if is_prefix else n == pattern)]
        if not found:
            raise unknown("output", pattern, places)
        chosen += found
    return {name: places[name] for name in chosen} or places


def logits_of(outputs: Mapping[str, int]) -> str:
    """Name the output that --last-logits shortens."""
    return "logits" if "logits" in outputs else next(iter(outputs))


def not_logits(name: str) -> ProfilerError:
    return ProfilerError(
        f"its output {quoted(name)} is not [batch, position, vocabulary]. Drop --last-logits."
    )


def with_state(model: Model, pairs: Mapping[str, str]) -> Model:
    """Record which outputs a session feeds back as which inputs."""
    given = {each.name: each.element for each in model.inputs}
    returned = dict(zip(model.outputs, model.results.get(MAIN, ()), strict=False))
    for name, output in pairs.items():
        if name not in given:
            raise unknown("input", name, given)
        if output not in returned:
            raise unknown("output", output, returned)
        if given[name] != returned[output]:
            raise ProfilerError(
                f"{output} is {returned[output]}, so it cannot be the next {name}, which is "
                f"{given[name]}."
            )
    return replace(model, state={**model.state, **pairs})


def format_of(path: Path) -> str:
    try:
        path.open("rb").close()
    except OSError as error:
        raise ProfilerError(f"cannot read {describe_os_error(error, path)}") from error
    if path.suffix.lower() in _CHECKPOINTS:
        raise ProfilerError(
            f"{path} is a checkpoint, not a program. Save a .pt2 file with torch.export.save."
        )
    return _FORMATS.get(path.suffix.lower(), "mlir")


def refusal(model: Model, problem: str) -> str:
    """Explain the compiler's error, by the source's node where the error names one."""
    names = [name for name in node_names(problem.partition("): ")[0]) if name in model.node_types]
    if not names:
        return f"IREE cannot compile it: {problem}"
    cause = problem.partition("): ")[2].partition(": %")[0]
    is_static = all(isinstance(size, int) for each in model.inputs for size in each.shape)
    other_cure = "" if is_static else ", or give --dim single sizes"
    return (
        f"IREE cannot compile its node {quoted(names[0])}, a {model.node_types[names[0]]} "
        f"({cause}). Export the model with other ops in its place{other_cure}."
    )
