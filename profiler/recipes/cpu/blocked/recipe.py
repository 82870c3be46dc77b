"""The `blocked` recipe: cache blocking around a register tile, with packing inside the dispatch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from ....core.arithmetic import ceil_div
from ....core.sizes import highest, lowest
from ....core.target import Target
from ....emitters.builder import Function, Tensor
from ....emitters.epilogue import Operands, after
from ....operations.matmul import Matmul
from ....operations.product import Product
from ...base import SLICES, Candidate, Knob
from ...config import Dispatch
from ...products import as_matmul, copies_patches
from ..gemm.base import AHEAD, NEST_KNOBS, CpuProductRecipe, problem_of_tile
from ..gemm.cost_model import CostModel
from ..gemm.nest import emit_nest
from ..gemm.space import nest_space
from ..gemm.workgroup import K_GRANULE, Workgroup, packs_ahead, reads_in_place
from ..microkernels import micro_kernel
from ..microkernels.base import MicroKernel
from ..sinks.partial_sums import PartialSums, can_fuse
from ..sources.matrix import JoinedRows, MatrixRows, PackedRows
from ..sources.panels import ConstantPanels, reads_constant_panels, rhs_source, with_weights_packed
from .streaming import stream

_MOST_STREAMED_ROWS = 4
# Enough that the weights arrive from memory in time, and few enough to stay in L2.
_STRIP_ROWS = 128
# What streaming takes of the loop nest's time, on rows that are few enough.
_STREAMING_GAIN = 0.85


class Blocked(CpuProductRecipe):
    name = "blocked"
    help = "explicit loops: cache blocks around a register tile, packed just before use"
    knobs = (
        *NEST_KNOBS,
        Knob("strip", "up to {} rows are taken at a time", is_minor=True),
        Knob("few", "up to {} rows stream the weights instead", highest=8),
        Knob("streams", "they read {} panels at once", highest=16),
        AHEAD,
        SLICES,
    )
    ends_in_own_dispatch = takes_ranges = takes_narrow_weights = True

    def matmul_space(self, model: CostModel, slices: int) -> Iterable[Candidate]:
        found = sorted(self._nests(model, slices), key=lambda each: each.cost)
        operation, rows = model.operation, model.rows
        streamable = [c for c in found if _can_stream(Dispatch(operation, c.config), model.micro)]
        if lowest(rows) > _MOST_STREAMED_ROWS or not streamable:
            return found
        few = min(highest(rows), _MOST_STREAMED_ROWS)
        if highest(rows) > few:
            knobs = {"few": few, "streams": 4, "ahead": 512}
            return [Candidate(each.config.but(**knobs), each.cost) for each in streamable]
        best = found[0].cost
        for each in {each.config["nr"]: each for each in reversed(streamable)}.values():
            for rank, (streams, ahead) in enumerate(product((4, 2, 6), (512, 0, 2048))):
                cost = _STREAMING_GAIN * best * (1 + 0.01 * rank + 0.001 * each.cost / best)
                config = each.config.but(few=few, streams=streams, ahead=ahead)
                found.append(Candidate(config, cost))
        return found

    def _nests(self, model: CostModel, slices: int) -> Iterator[Candidate]:
        """A dynamic M is cut into strips of a fixed height, so that one blocking suits every M."""
        if isinstance(model.rows, int) or not packs_ahead(model.operation, model.micro):
            yield from nest_space(self.name, model, slices)
            return
        typical = CostModel(model.dynamic_operation, model.micro, _STRIP_ROWS * 3 // 4)
        scale = model.operation.m / typical.operation.m
        for each in nest_space(self.name, typical, slices):
            for rank, rows in enumerate((_STRIP_ROWS, 4 * _STRIP_ROWS)):
                strip = rows * (each.config["gm"] or 1)
                config = each.config.but(strip=strip if strip < highest(model.rows) else 0)
                yield Candidate(config, each.cost * scale * (1 + 0.01 * rank))
                if not config["strip"]:
                    break

    def problem(self, dispatch: Dispatch[Product], target: Target) -> str:
        operation, config = dispatch.operation, dispatch.config
        micro = micro_kernel(operation.input_type, target, config)
        most_slices = ceil_div(operation.k, micro.depth * K_GRANULE)
        if config.slices > most_slices:
            return f"it can have at most {most_slices} slices"
        if not reads_in_place(operation, micro, config.word("pack")):
            return "this type and layout need more packing"
        if config["few"] and not _can_stream(dispatch, micro):
            return "few needs an unbatched float matmul with constant weights and pack=rhs or both"
        return problem_of_tile(config, micro)

    def reads_parts(self, dispatch: Dispatch[Product], widths: Sequence[int]) -> bool:
        operation, config = dispatch.operation, dispatch.config
        is_plain = operation.input_type == "f32" and not copies_patches(operation)
        is_whole = not any(width % K_GRANULE for width in widths)
        return is_plain and is_whole and config.word("pack") not in ("lhs", "both")

    def multiply(
        self, function: Function, dispatch: Dispatch[Matmul], target: Target, given: Operands
    ) -> Tensor:
        operation, config = dispatch.operation, dispatch.config
        micro = micro_kernel(operation.input_type, target, config)
        flips = operation.is_transposed_vector_product
        fuses = config.slices == 1 and not flips and can_fuse(given.epilogue, operation.result_type)
        inner = given if fuses else given.without_epilogue()
        if flips:  # Vectors run along N, so the long side goes there.
            dispatch = replace(dispatch, operation=operation.flipped())
            inner = Operands((given.rhs, given.lhs))
        inner = with_weights_packed(function, dispatch, micro, inner)
        workgroup = Workgroup(micro, dispatch, inner)
        lhs = (PackedRows if config.word("pack") in ("lhs", "both") else MatrixRows)(workgroup)
        if given.joined:
            lhs, config = JoinedRows(workgroup), config.but(few=0)
        nest = partial(emit_nest, lhs, rhs_source(dispatch, workgroup), PartialSums(workgroup))
        rows, code = workgroup.m, workgroup.code
        heights = range(lowest(rows), min(config["few"], highest(rows)) + 1)
        streaming = partial(stream, ConstantPanels(workgroup), target.vector_registers)
        code.up_to(rows, config["few"], partial(code.switch, rows, heights, streaming), nest)
        result = workgroup.product(function, operation.result_shape)
        return result if fuses else after(function, result, operation.result_dims, given)


def _can_stream(dispatch: Dispatch[Product], micro: MicroKernel) -> bool:
    operation, config = as_matmul(dispatch.operation), dispatch.config
    is_plain = operation.batch == config.slices == 1 and not operation.is_transposed_vector_product
    reads_rows = reads_in_place(operation, micro, "rhs")
    return is_plain and reads_rows and reads_constant_panels(Dispatch(operation, config), micro)
