"""The `blocked` recipe: cache blocking around a register tile, with packing inside the dispatch."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

from ...core.arithmetic import ceil_div, round_up
from ...core.sizes import highest, lowest
from ...core.target import Target
from ...emitters.builder import Function, Tensor
from ...emitters.epilogue import Operands, after
from ...emitters.words import K_GRANULE, Word
from ...operations.matmul import Matmul
from ...operations.product import Product
from ..base import SLICES, Candidate, Knob
from ..config import Dispatch
from ..products import as_matmul
from .gemm.base import CpuProductRecipe, problem_of_tile
from .gemm.machine import Machine
from .gemm.nest import NEST_KNOBS, Nest, reads_panels, with_weights_packed
from .gemm.packing import packs_ahead, reads_in_place
from .gemm.space import nest_space
from .gemm.streaming import STREAMING_KNOBS, emit_by_rows
from .gemm.workgroup import Workgroup

_MOST_STREAMED_ROWS = 4
# Enough that the weights arrive from memory in time, and few enough to stay in the second cache.
_STRIP_ROWS = 128
# What streaming takes of the loop nest's time, on rows that are few enough.
_STREAMING_GAIN = 0.85


class Blocked(CpuProductRecipe):
    name = "blocked"
    help = "explicit loops: cache blocks around a register tile, packed just before use"
    knobs = (
        *NEST_KNOBS,
        Knob("strip", "up to {} rows are taken at a time", is_minor=True),
        *STREAMING_KNOBS,
        SLICES,
    )
    writes_in_place = takes_ranges = takes_narrow_weights = True

    def matmul_space(self, machine: Machine, slices: int) -> Iterable[Candidate]:
        found = sorted(self._nests(machine, slices), key=lambda each: each.cost)
        operation, rows = machine.operation, machine.rows
        streamable = [each for each in found if _can_stream(Dispatch(operation, each.config))]
        if lowest(rows) > _MOST_STREAMED_ROWS or not streamable:
            return found
        few = min(highest(rows), _MOST_STREAMED_ROWS)
        if highest(rows) > few:
            return [
                replace(c, config=c.config.but(few=few, streams=4, ahead=512)) for c in streamable
            ]
        by_width = {each.config["nr"]: each for each in reversed(streamable)}
        return found + [
            Candidate(
                each.config.but(few=few, streams=streams, ahead=ahead),
                _STREAMING_GAIN
                * found[0].cost
                * (1 + 0.01 * rank + 0.001 * each.cost / found[0].cost),
            )
            for each in by_width.values()
            for rank, (streams, ahead) in enumerate(product((4, 2, 6), (512, 0, 2048)))
        ]

    def _nests(self, machine: Machine, slices: int) -> Iterator[Candidate]:
        """Blocks that suit thousands of rows are slow on dozens. So a range is taken in strips,
        which are all alike, and the blocks suit those."""
        if isinstance(machine.rows, int) or not packs_ahead(machine.operation):
            yield from nest_space(self.name, machine, slices)
            return
        typical = Machine(machine.given, machine.target, _STRIP_ROWS * 3 // 4)
        for each in nest_space(self.name, typical, slices):
            for rank, rows in enumerate((_STRIP_ROWS, 4 * _STRIP_ROWS)):
                strip = rows * (each.config["gm"] or 1)
                config = each.config.but(strip=strip * (strip < highest(machine.rows)))
                yield Candidate(config, each.cost * (1 + 0.01 * rank))
                if not config["strip"]:
                    break

    def problem(self, dispatch: Dispatch[Product], target: Target) -> str:
        operation, config = dispatch.operation, dispatch.config
        most_slices = ceil_div(operation.k, Word.of(operation.input_type).depth * K_GRANULE)
        if config.slices > most_slices:
            return f"it can have at most {most_slices} slices"
        if not reads_in_place(operation, config.word("pack")):
            return "this type and layout need more packing"
        if config["few"] and not _can_stream(dispatch):
            return "only unbatched real rows stream, past constant weights that are packed"
        return problem_of_tile(dispatch, target)

    def multiply(
        self, function: Function, dispatch: Dispatch[Matmul], target: Target, given: Operands
    ) -> Tensor:
        operation = dispatch.operation
        flips = operation.is_transposed_vector_product
        keeps_type = given.epilogue.result_element(operation.result_type) == operation.result_type
        fuses = dispatch.config.slices == 1 and keeps_type and not flips
        inner = given if fuses else Operands(given.tensors)
        if flips:  # Vectors run along N, so the long side goes there.
            dispatch = replace(dispatch, operation=operation.flipped())
            inner = Operands((given.rhs, given.lhs))
        workgroup = Workgroup(dispatch, target, with_weights_packed(function, dispatch, inner))
        words = ceil_div(dispatch.config["kc"], workgroup.code.word.depth)
        emit_by_rows(Nest(workgroup, round_up(words, K_GRANULE)), target.vector_registers)
        result = workgroup.product(function, operation.result_shape)
        return result if fuses else after(function, result, operation.result_dims, given)


def _can_stream(dispatch: Dispatch[Product]) -> bool:
    operation, config = as_matmul(dispatch.operation), dispatch.config
    is_plain = operation.batch == config.slices == Word.of(operation.input_type).depth == 1
    return (
        is_plain
        and not operation.is_transposed_vector_product
        and reads_panels(Dispatch(operation, config))
    )
