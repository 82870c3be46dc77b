"""The `dot` recipe: vectors run along K, for products with very few rows or columns."""

from dataclasses import replace

from ...core.arithmetic import ceil_div
from ...core.config import Dispatch
from ...core.target import Target
from .. import linalg
from ..builder import Function, Tensor
from ..operands import Operands
from .control import Index, Values
from .executable import Executable


def dot(function: Function, dispatch: Dispatch, target: Target, lhs: Tensor, rhs: Tensor) -> Tensor:
    operation, config = dispatch.operation, dispatch.config
    if operation.lhs_transposed and operation.m > 1:
        lhs = linalg.swap_last_dims(function, lhs)
    if not operation.rhs_transposed and operation.n > 1:
        rhs = linalg.swap_last_dims(function.weights, rhs)
    along_k = replace(dispatch, operation=replace(operation, layout="tn"))
    executable = Executable(along_k, target, Operands(lhs, rhs))
    code, m, n, mr, nr = executable.code, operation.m, operation.n, config["mr"], config["nr"]
    loops = [
        ("tile", *executable.m_range(ceil_div(m, mr))),
        ("panel", *executable.n_range(ceil_div(n, nr))),
    ]
    # The longer side goes outside, so that the large operand is read once.
    outer, inner = loops if m >= n else loops[::-1]
    with (
        code.loop("batch", *executable.batch_range()) as batch,
        code.loop(*outer) as i,
        code.loop(*inner) as j,
    ):
        tile, panel = (i, j) if m >= n else (j, i)

        def multiply(height: int, width: int) -> None:
            rows = [tile * mr + row for row in range(height)]
            _multiply(executable, batch, rows, [panel * nr + column for column in range(width)])

        code.by_size(
            tile, m, mr, lambda height: code.by_size(panel, n, nr, lambda w: multiply(height, w))
        )
    return executable.call(function, operation.result_shape)


def _multiply(
    executable: Executable, batch: Index, rows: list[Index], columns: list[Index]
) -> None:
    """The dot products of some rows with some columns."""
    code, result, unroll = executable.code, executable.result, executable.config["kr"]
    lhs, rhs = executable.lhs.in_batch(batch), executable.rhs.in_batch(batch)
    count, width = len(rows) * len(columns), code.lanes * code.word.depth

    def step(k: Index, sums: Values, valid: int = width) -> Values:
        left, right = (
            [code.words_along_k(side.buffer, side.at(line, k), valid, code.lanes) for line in lines]
            for side, lines in ((lhs, rows), (rhs, columns))
        )
        totals = iter(sums)
        return [code.multiply_add(x, y, next(totals)) for x in left for y in right]

    def unrolled(k: Index, sums: Values) -> Values:
        # Each step has sums of its own, which hides the latency of the additions.
        parts = [step(k + i * width, sums[i * count : (i + 1) * count]) for i in range(unroll)]
        return [total for part in parts for total in part]

    stride = unroll * width
    whole = lhs.k // stride * stride
    sums = [code.zeros(code.lanes, code.word.element)] * (count * unroll)
    parts = code.carry("k", (0, whole, stride), sums, code.register, unrolled)
    sums = parts[:count]
    for index, part in enumerate(parts[count:]):
        sums[index % count] = code.add(sums[index % count], part)
    for k in range(whole, lhs.k, width):
        sums = step(k, sums, min(width, lhs.k - k))
    places = [row * rhs.extent + column for row in rows for column in columns]
    for total, place in zip(sums, places, strict=True):
        value = code.convert(code.sum_lanes(total), code.lanes, code.word.element, result.element)
        code.store(value, result, executable.result_start(batch) + place, 1, code.lanes)
