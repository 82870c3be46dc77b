"""The `direct` recipe: `blocked` for a convolution, reading each window where it lies."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from math import gcd

from ...core.arithmetic import ceil_div, round_up
from ...core.elements import BYTES
from ...core.target import Target
from ...emitters import linalg
from ...emitters.builder import Function, Tensor
from ...emitters.epilogue import Operands, after
from ...operations.conv import Conv
from ..base import Candidate, Recipe
from ..config import Dispatch
from ..products import copies_patches, in_nhwc, with_planes_stacked
from .gemm.base import AREA, NEST_KNOBS, STRIP, problem_of_tile
from .gemm.cost_model import CostModel
from .gemm.nest import emit_nest
from .gemm.space import COPY_CYCLES, nest_space, space_by_strips
from .gemm.workgroup import Workgroup
from .microkernels import micro_kernel, worth_trying
from .microkernels.base import MicroKernel
from .sinks.partial_sums import PartialSums, can_fuse
from .sources.conversions import Conversion
from .sources.panels import rhs_source, with_weights_packed
from .sources.trimmed_windows import TRIM, TrimmedWindows, can_trim, share_kept
from .sources.windows import Windows
from .subpixel import (
    PhasedSums,
    PhasedWindows,
    PhasedWorkgroup,
    cropped,
    interleaved,
    share_multiplied,
    subpixel_conv,
    subpixel_filters,
)

# Leaving taps out costs more loops, so it is not tried where more than this share is kept.
_MOST_KEPT = 0.96


class Direct(Recipe[Conv]):
    name = "direct"
    help = "explicit loops that read each window of the image where it lies"
    backend = "cpu"
    operation_type = Conv
    knobs = (*NEST_KNOBS, STRIP, AREA, TRIM)
    takes_ranges = reads_layouts = True

    def supports(self, operation: Conv, target: Target) -> bool:
        window = operation.geometry
        is_simple = max(*window.dilation, *window.stride) == 1
        if window.is_spread and (not is_simple or min(cropped(window)) < 0):
            return False
        return operation.input_type != "i8" and _narrowed(operation, target).vector_bytes >= 16

    def space(self, operation: Conv, target: Target, slices: int) -> Iterable[Candidate]:
        if not copies_patches(operation) and operation.is_plain:
            return  # `blocked` is the same, with simpler addresses.
        plain, target = subpixel_conv(operation).planar, _narrowed(operation, target)
        run, copying = plain.geometry.run, COPY_CYCLES if plain.geometry.is_padded else 0
        for micro in worth_trying(plain.input_type, target):
            if run % micro.depth and not operation.constant_weights:
                continue
            is_phased = _is_phased(operation, micro)
            for each in space_by_strips(plain, micro, partial(self._nests, run), copying):
                share = share_multiplied(operation, each.config, micro) if is_phased else 1
                yield Candidate(each.config, each.cost * share)
            if can_trim(operation, micro):
                yield from self._trimmed(plain, micro)

    def _trimmed(self, operation: Conv, micro: MicroKernel) -> Iterator[Candidate]:
        window = operation.geometry
        share = cache(partial(share_kept, window))
        if share(1) > _MOST_KEPT:
            return
        for width in (0, window.output[1]):
            nests = partial(self._nests, window.run, image_width=width)
            for each in space_by_strips(operation, micro, nests, COPY_CYCLES):
                if (kept := share(each.config["mr"])) <= _MOST_KEPT:
                    yield Candidate(each.config.but(trim=1), each.cost * kept)

    def _nests(self, run: int, model: CostModel, image_width: int = 0) -> Iterator[Candidate]:
        """Each run is padded to whole words."""
        words = ceil_div(run, model.micro.depth)
        model.k_words, model.image_width = model.operation.k // run * words, image_width
        return nest_space(self.name, model, 1, words)

    def problem(self, dispatch: Dispatch[Conv], target: Target) -> str:
        operation, config = subpixel_conv(dispatch.operation).planar, dispatch.config
        micro, run = _micro_kernel(dispatch, target), operation.geometry.run
        if config.word("pack") != "rhs":
            return "pack must be rhs"
        if config["kc"] % round_up(run, micro.depth):
            return f"kc must be a multiple of {round_up(run, micro.depth)}"
        if run % micro.depth and not operation.constant_weights:
            return f"{micro.name} needs constant weights, or a multiple of {micro.depth} channels"
        if config["trim"] and not can_trim(dispatch.operation, micro):
            return "trim needs a plain convolution of a static image with zeros around it"
        return problem_of_tile(config, micro, operation)

    def reads_parts(self, dispatch: Dispatch[Conv], widths: Sequence[int]) -> bool:
        return dispatch.operation.groups == 1

    def emit(
        self, function: Function, dispatch: Dispatch[Conv], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, config = dispatch.operation, dispatch.config
        plain, micro = subpixel_conv(operation), _micro_kernel(dispatch, target)
        matmul, is_phased = Dispatch(plain.as_matmul(), config), _is_phased(operation, micro)
        is_in_order = is_phased or plain is operation

        def in_strips(given: Operands) -> Tensor:
            fuses = is_in_order and can_fuse(given.epilogue, operation.result_type)
            inner, filters = (
                given if fuses else given.without_epilogue(),
                given.rhs,
            )
            if plain is not operation:
                filters = subpixel_filters(function.weights, operation, filters)
                filters = linalg.reshape(function.weights, filters, matmul.operation.rhs_shape)
            inner = inner.with_tensors(
                given.lhs, with_planes_stacked(function.weights, plain, filters)
            )
            inner = with_weights_packed(function, matmul, micro, inner, plain.planar.geometry.run)
            conversion, shape = (
                Conversion(micro, operation.input_type),
                operation.as_matmul().result_shape,
            )
            if is_phased:
                phased = PhasedWorkgroup(micro, dispatch, inner)
                emit_nest(
                    PhasedWindows(phased, conversion),
                    rhs_source(matmul, phased),
                    PhasedSums(phased),
                )
                result = phased.product(function, shape)
            else:
                workgroup = Workgroup(micro, matmul, inner, plain.planar)
                source = TrimmedWindows if config["trim"] else Windows
                windows = source(workgroup, plain, conversion)
                emit_nest(windows, rhs_source(matmul, workgroup), PartialSums(workgroup))
                result = workgroup.product(function, matmul.operation.result_shape)
            if not is_in_order:
                result = linalg.reshape(function, interleaved(function, operation, result), shape)
            return result if fuses else after(function, result, "mn", given)

        return [in_nhwc(function, operation, given, in_strips)]


def _is_phased(operation: Conv, micro: MicroKernel) -> bool:
    return operation.geometry.is_spread and operation.n // operation.groups % micro.code.lanes == 0


def _micro_kernel(dispatch: Dispatch[Conv], target: Target) -> MicroKernel:
    operation = dispatch.operation
    return micro_kernel(operation.input_type, _narrowed(operation, target), dispatch.config)


def _narrowed(operation: Conv, target: Target) -> Target:
    """Narrow the target's vectors until their lanes can be filters of one group."""
    groups, word = operation.geometry.groups, max(4, BYTES[operation.input_type])
    width = gcd(operation.n // groups * word, target.vector_bytes)
    return replace(target, vector_bytes=width) if groups > 1 else target
