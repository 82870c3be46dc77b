"""The `blocked` recipe: cache blocking around a register tile, with packing inside the dispatch."""

from collections.abc import Iterable
from dataclasses import replace

from ...core.arithmetic import ceil_div, round_up
from ...core.target import Target
from ...emitters.builder import Function, Tensor
from ...emitters.epilogue import Operands, after
from ...emitters.words import K_GRANULE, Word
from ...operations.matmul import Matmul
from ...operations.product import Product
from ..base import SLICES, Candidate
from ..config import Dispatch
from .gemm.base import CpuProductRecipe, problem_of_tile
from .gemm.machine import Machine
from .gemm.nest import NEST_KNOBS, Nest, with_weights_packed
from .gemm.packing import reads_in_place
from .gemm.space import nest_space
from .gemm.workgroup import Workgroup


class Blocked(CpuProductRecipe):
    name = "blocked"
    help = "explicit loops: cache blocks around a register tile, packed just before use"
    knobs = (*NEST_KNOBS, SLICES)
    is_opaque = writes_in_place = True

    def matmul_space(self, machine: Machine, slices: int) -> Iterable[Candidate]:
        return nest_space(self.name, machine, slices)

    def problem(self, dispatch: Dispatch[Product], target: Target) -> str:
        operation, config = dispatch.operation, dispatch.config
        most_slices = ceil_div(operation.k, Word.of(operation.input_type).depth * K_GRANULE)
        if config.slices > most_slices:
            return f"it can have at most {most_slices} slices"
        if not reads_in_place(operation, config.word("pack")):
            return "this type and layout need more packing"
        return problem_of_tile(dispatch, target)

    def multiply(
        self, function: Function, dispatch: Dispatch[Matmul], target: Target, given: Operands
    ) -> Tensor:
        operation = dispatch.operation
        fuses = dispatch.config.slices == 1 and not operation.is_transposed_vector_product
        inner = given if fuses else Operands(given.tensors)
        if operation.is_transposed_vector_product:
            # Vectors run along N, so the long side goes there.
            dispatch = replace(dispatch, operation=operation.flipped())
            inner = Operands((given.rhs, given.lhs))
        workgroup = Workgroup(dispatch, target, with_weights_packed(function, dispatch, inner))
        words = ceil_div(dispatch.config["kc"], workgroup.code.word.depth)
        Nest(workgroup, round_up(words, K_GRANULE)).emit()
        result = workgroup.call(function, operation.result_shape)
        return result if fuses else after(function, result, operation.result_dims, given)
