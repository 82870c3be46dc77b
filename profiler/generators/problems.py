"""Which operations a command works on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..core.errors import ProfilerError
from ..core.operation import Operation
from ..core.operation_names import KINDS
from .sweep import (
    DEFAULT_BATCH,
    DEFAULT_SIZE,
    Problem,
    Sweep,
    comma_list,
    expand,
    parse_layouts,
    parse_sizes,
    parse_slices,
    parse_types,
)


@dataclass(frozen=True)
class Shapes:
    """The shape flags, as the user typed them."""

    suite: str | None = None
    m: str | None = None
    n: str | None = None
    k: str | None = None
    batch: str | None = None
    dtype: str | None = None
    layout: str | None = None
    slices: str | None = None
    operations: Sequence[Operation] = ()

    @property
    def has_sizes(self) -> bool:
        return any(text is not None for text in (self.m, self.n, self.k, self.batch))


def problems_for(shapes: Shapes, kinds: Sequence[str], default_suite: str) -> list[Problem]:
    """Named operations, suites and sizes add up. Types, layouts and slices override a suite's."""
    from .suites import load_suite, sweep_of

    sweeps = _from_sizes(shapes, kinds) if shapes.has_sizes else []
    if shapes.suite is not None:
        names = [shapes.suite] if "." in shapes.suite else comma_list(shapes.suite) or [""]
        names = [default_suite if name.lower() == "default" else name for name in names]
        sweeps += [sweep for name in names for sweep in load_suite(name)]
    elif not sweeps and not shapes.operations:
        wants_only_convolutions = list(kinds) == ["conv2d"]
        sweeps = load_suite("resnet" if wants_only_convolutions else default_suite)
    if shapes.dtype is not None:
        sweeps = [replace(sweep, types=parse_types(shapes.dtype)) for sweep in sweeps]
    if shapes.layout is not None:
        sweeps = [replace(sweep, layouts=parse_layouts(shapes.layout)) for sweep in sweeps]
    if not sweeps and (shapes.dtype or shapes.layout):
        raise ProfilerError(
            "an operation's name holds its types and layout; drop --dtype and --layout."
        )
    sweeps = [*map(sweep_of, shapes.operations), *sweeps]
    if shapes.slices is not None:
        slices = parse_slices(shapes.slices, "--split-k-slices")
        sweeps = [replace(sweep, slices=slices) for sweep in sweeps]
    return expand(sweeps, "the sweep")


def _from_sizes(shapes: Shapes, kinds: Sequence[str]) -> list[Sweep]:
    def sizes(label: str, default: int) -> list[int]:
        text = getattr(shapes, label)
        return [default] if text is None else parse_sizes(text, f"--problem-{label}")

    m, n, k = (sizes(label, DEFAULT_SIZE) for label in "mnk")
    batch = sizes("batch", DEFAULT_BATCH)
    if not kinds:
        # Without a kind, the flags that were given say which are meant.
        kinds = ["batch_matmul" if shapes.batch is not None else "matmul"]
        kinds = [*kinds, "matmul_splitk"] if shapes.slices is not None else kinds
    if len(kinds) > 1:  # Sizes alone make no convolution.
        kinds = [kind for kind in kinds if kind != "conv2d"]
    return [
        Sweep(kind, m, n, k, batch if kind == "batch_matmul" else [1])
        for kind in KINDS
        if kind in kinds
    ]
