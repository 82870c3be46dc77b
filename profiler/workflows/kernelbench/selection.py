"""From the flags of `kernelbench run` to the kernels and their sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...core.errors import ProfilerError
from ...core.limits import usable_memory
from .discovery import Checkout, KernelFile
from .expressions import parse_arguments
from .kernel_list import Listed, read_list
from .running import Job
from .spec import KernelSpec, Limits, parse_dtype, parse_tensor

_MOST_BYTES = 256 << 20


@dataclass(frozen=True)
class SizeFlags:
    infer: bool
    input_shapes: str | None
    output_shape: str | None
    init_args: str | None
    max_gflop: float


@dataclass(frozen=True)
class Selection:
    checkout: Path
    kernel_list: Path | None
    wanted: Sequence[str]
    levels: Sequence[int]
    ignored: Sequence[str]

    def jobs(self, dtype: str, sizes: SizeFlags) -> list[Job]:
        checkout = Checkout(self.checkout)
        if self.kernel_list:
            chosen = _kernels_of_list(checkout, self.kernel_list, self.wanted, self.levels)
        else:
            chosen = [(f, Listed(f.name)) for f in checkout.select(self.wanted, self.levels)]
        return [
            _job_for(file, listed, parse_dtype(dtype), sizes)
            for file, listed in chosen
            if not any(map(file.matches, self.ignored))
        ]


def _kernels_of_list(
    checkout: Checkout, path: Path, selectors: Sequence[str], levels: Sequence[int]
) -> list[tuple[KernelFile, Listed]]:
    kept = []
    for listed in read_list(path):
        file = checkout.listed(listed.kernel)
        named = file or KernelFile(Path(listed.kernel), listed.kernel.removesuffix(".py"))
        in_level = named.id and named.id[0] in levels
        if in_level or any(map(named.matches, selectors)) or not (selectors or levels):
            if file is None:
                raise ProfilerError(f"{path} lists {listed.kernel}, which the checkout lacks.")
            kept.append((file, listed))
    if not kept:
        raise ProfilerError(f"{path} lists none of the kernels that were asked for.")
    return kept


def _job_for(file: KernelFile, listed: Listed, dtype: str, flags: SizeFlags) -> Job:
    """Flags override a list. Only a kernel whose sizes nobody gave is scaled down."""
    if flags.infer and flags.input_shapes:
        raise ProfilerError("--infer-shapes and --input-shapes contradict each other. Drop one.")
    if flags.infer or flags.input_shapes:
        kept = None if flags.infer else listed.init_args
        listed = replace(listed, inputs=None, output_shape=None, init_args=kept, flops=None)
    inputs = listed.inputs
    if flags.input_shapes:
        inputs = tuple(map(parse_tensor, flags.input_shapes.split(",")))
    init_args = listed.init_args if flags.init_args is None else parse_arguments(flags.init_args)
    is_sized = flags.infer or inputs is not None or init_args is not None
    limits = Limits(flags.max_gflop * 1e9, min(_MOST_BYTES, usable_memory() // 32))
    return Job(
        KernelSpec(file.path, file.name, dtype, inputs, init_args),
        listed if is_sized else replace(listed, output_shape=None, flops=None),
        None if is_sized else limits,
        parse_tensor(flags.output_shape).shape if flags.output_shape else None,
    )
