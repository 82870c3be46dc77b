"""The flags that describe a model and its build."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..core.errors import ProfilerError
from . import options as o

if TYPE_CHECKING:
    from ..workflows.models import ModelRequest

Inputs = Annotated[
    Path | None,
    Option(metavar="FILE.npz|DIR", help="Sample inputs, each under its name, or a folder of such."),
]
EntryPoint = Annotated[
    str | None, Option(metavar="NAME", help="The entry point to run, in MLIR that has several.")
]
COMPILER_FLAGS = "[--iree-FLAG | @FILE]..."
ExternalWeights = Annotated[
    bool,
    Option(
        "--external-weights", help="Write the weights to a parameter file, and not into the module."
    ),
]


@dataclass(frozen=True)
class ModelFlags:
    dims: o.Dims = None
    parameters: Annotated[
        list[str] | None,
        Option(
            "--parameters",
            metavar="SCOPE=FILE",
            help="Weights in .irpa or .safetensors; repeat it.",
        ),
    ] = None

    def request(
        self,
        words: Sequence[str],
        inputs: Path | None = None,
        function: str | None = None,
        external_weights: bool = False,
    ) -> "list[ModelRequest]":
        """Make a request for each path among the words. The other words are the compiler's
        flags."""
        from ..models.samples import read_samples
        from ..models.signature import parse_dims
        from ..workflows.models import ModelRequest, parse_packaging

        flags = [word for word in words if word.startswith(("--", "@")) and not Path(word).exists()]
        packaging = parse_packaging(flags, self.parameters or (), external_weights)
        samples = read_samples(inputs) if inputs else {}
        read = [
            *map(Path, samples),
            *(Path(flag[1:]) for flag in flags if flag.startswith("@")),
        ]
        dims = parse_dims(self.dims or ())
        command = shlex.join(["dispatch-profiler", *sys.argv[1:]])
        return [
            ModelRequest(Path(word), dims, samples, function, packaging, (), read, command=command)
            for word in words
            if word not in flags
        ]


def exactly(count: int, requests: "Sequence[ModelRequest]", what: str) -> "Sequence[ModelRequest]":
    if len(requests) != count:
        given = ", ".join(str(each.source) for each in requests) or "nothing"
        raise ProfilerError(
            f"give {what}, not {given}. A compiler's flag is written --iree-NAME=VALUE."
        )
    return requests
