"""What the explicit CUDA kernels share: bindings, slices of K, the epilogue and the launch."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from math import gcd

from ...backends.cuda.architectures import WARP
from ...core.arithmetic import ceil_div, round_up
from ...core.elements import BYTES, is_float
from ...core.sizes import Shape, Size, count_of, variables_of
from ...core.target import Target
from ...emitters.activations import fast_ops
from ...emitters.builder import Function, Index, Tensor, signless
from ...emitters.epilogue import Operands, evaluate
from ...emitters.executable import dispatch_code
from ...emitters.loops import Loops, Values
from ...emitters.ptx import DeviceBuffer, Ptx
from ...emitters.vectors import Buffer, vector_type
from ...operations.matmul import Matmul
from ..config import Config, Dispatch
from ..products import ProductRecipe

LAUNCH_CYCLES = 4000
_SUMMING_THREADS = 128
Place = tuple[Index, Index, Index, Index]
"""A slice of K, and the batch, row and column of an element of the result."""


class ExplicitCudaRecipe(ProductRecipe):
    backend = "cuda"
    ends_in_own_dispatch = takes_ranges = True

    @abstractmethod
    def threads(self, config: Config) -> int: ...

    @abstractmethod
    def write(self, kernel: "CudaKernel", config: Config) -> Callable[[Loops], Index]:
        """Emit the body. Returns how to count the workgroups."""

    def remarks(self, config: Config) -> list[str]:
        return [f"so a workgroup has {self.threads(config)} threads"]

    def multiply(
        self, function: Function, dispatch: Dispatch[Matmul], target: Target, given: Operands
    ) -> Tensor:
        operation, config = dispatch.operation, dispatch.config
        slices = config.slices
        kernel = CudaKernel(operation, given if slices == 1 else Operands(given.tensors), slices)
        result = kernel.launch(function, self.threads(config), self.write(kernel, config))
        return (
            result
            if slices == 1
            else _sum_slices(function, operation, replace(given, tensors=(result,)))
        )


def aligned_count(length: Size, element_bytes: int) -> int:
    """How many elements one access of up to 16 bytes can take, in rows of this length."""
    return gcd(length, 16 // element_bytes) if isinstance(length, int) else 1


class CudaKernel:
    def __init__(self, operation: Matmul, given: Operands, slices: int = 1) -> None:
        """With several slices, the result holds each one's accumulators."""
        self.operation, self.slices, self._given = operation, slices, given
        self.batch, self.m, self.n = operation.size("batch"), operation.size("m"), operation.n
        self.accumulator_type = "f32" if is_float(operation.result_type) else "i32"
        self._main_type = operation.result_type if slices == 1 else self.accumulator_type
        self._shape = (slices, *operation.result_shape) if slices > 1 else operation.result_shape
        tensors = (*given.tensors, *given.fused)
        self._tensors = {
            DeviceBuffer(f"%input{i}", count_of(t.shape), _stored(t.element)): t
            for i, t in enumerate(tensors)
        }
        self.inputs = list(self._tensors)
        result_type = signless(given.epilogue.result_element(self._main_type))
        self.result = DeviceBuffer("%result", count_of(self._shape), result_type)
        self._outputs: dict[Buffer, Shape] = {self.result: self._shape}
        self.cluster = 1
        """So many neighbouring workgroups run at once, and reach each other's shared memory."""
        sizes = variables_of(
            size for shape in (self._shape, *(t.shape for t in tensors)) for size in shape
        )
        self.code = Ptx([*self.inputs, self.result], sizes)
        self.width = min(8, aligned_count(self.n, min(4, BYTES.get(result_type, 4))))
        """How many columns `finish` takes at once."""

    def slice_of_k(self, number: Index, step: int) -> tuple[Index, Index]:
        """Each but the last is a whole number of steps, and may be empty."""
        length = round_up(ceil_div(self.operation.k, self.slices), step)
        return number * length, self.code.minimum(number * length + length, self.operation.k)

    def scratch(self, size: int, alignment: int) -> str:
        """The address of so many bytes of global memory, which last as long as the launch."""
        buffer = DeviceBuffer("%scratch", size + alignment, "i8")
        self._outputs[buffer] = (buffer.size,)
        return self.code.aligned_address(buffer, alignment)

    def _offset(self, place: Place, dims: str) -> Index:
        found: Index = 0
        for dim, index, size in zip("bmn", place[1:], (self.batch, self.m, self.n), strict=True):
            found = found * size + index if dim in dims else found
        return found

    def finished(self, place: Place, accumulators: str, width: int) -> str:
        """Apply the epilogue to a vector of accumulators, whose place must exist."""
        code, epilogue = self.code, self._given.epilogue
        code.lanes = width
        values = [code.convert(accumulators, self.accumulator_type, self._main_type, width)]
        fused = self.inputs[len(self._given.tensors) :]
        for buffer, own in zip(fused, epilogue.operands, strict=True):
            vector = code.read(
                buffer, self._offset(place, own.dims), width if "n" in own.dims else 1
            )
            if "n" not in own.dims:
                scalar = code.element(vector, 0, 1, buffer.element)
                vector = code.spread(scalar, width, buffer.element)
            values.append(code.convert(vector, buffer.element, own.element, width))
        return evaluate(code, epilogue, values, self._main_type, width, fast_ops(code))

    def finish(self, place: Place, accumulators: str, width: int) -> None:
        """Store a vector of accumulators with its epilogue, if its row and column exist."""
        code, (part, _, row, column) = self.code, place
        with code.nested(f"scf.if {code.all_below([(row, self.m), (column, self.n)])} {{"):
            at = part * self.batch * self.m * self.n + self._offset(place, "bmn")
            finished = self.finished(place, accumulators, width)
            code.write(finished, self.result, at, width, self.result.element)

    def launch(
        self, function: Function, threads: int, workgroups: Callable[[Loops], Index]
    ) -> Tensor:
        label = f'dispatch_profiler = "{function.symbol}"'
        translation = (
            f"#iree_codegen.no_pipeline workgroup_size = [{threads}, 1, 1] subgroup_size = {WARP}"
        )
        function.evidence.append(label if function.is_labelled else translation)
        attributes = (
            f"translation_info = #iree_codegen.translation_info<pipeline = "
            f"{translation}, {{{label}}}>"
        )
        if self.cluster > 1:
            attributes += f", nvvm.cluster_dim = array<i32: {self.cluster}, 1, 1>"
        inputs: dict[Buffer, Tensor] = dict(self._tensors.items())
        return dispatch_code(
            function, self.code, inputs, self._outputs, workgroups, attributes, aligns_results=True
        )[0]


def _stored(element: str) -> str:
    return "i8" if element == "i1" else signless(element)


def _sum_slices(function: Function, operation: Matmul, given: Operands) -> Tensor:
    kernel = CudaKernel(operation, given)
    code, width, count = kernel.code, kernel.width, count_of(operation.result_shape)
    first = (code.block * _SUMMING_THREADS + code.thread) * width
    kind, add = (
        vector_type(width, kernel.accumulator_type),
        "arith.addf" if kernel.accumulator_type == "f32" else "arith.addi",
    )

    def one_slice(number: Index, totals: Values) -> Values:
        term = code.read(kernel.inputs[0], number * count + first, width)
        return [code.value("sum", f"{add} {totals[0]}, {term} : {kind}")]

    with code.when(first, count):
        (total,) = code.carry(
            "slice",
            (0, given.lhs.shape[0], 1),
            [code.zeros(width, kernel.accumulator_type)],
            kind,
            one_slice,
        )
        batch, row, column = code.digits(first, (kernel.batch, kernel.m, kernel.n))
        kernel.finish((0, batch, row, column), total, width)
    step = _SUMMING_THREADS * width
    return kernel.launch(
        function, _SUMMING_THREADS, lambda counting: counting.ceil_divide(count, step)
    )
