"""Matrix products, and determinants."""

from functools import reduce
from string import ascii_letters

from onnx_ir import Value

from ..writer import Writer, dtype_of, rank_of, rule, size_of
from .functions import function_body


@rule("MatMul")
def matmul(w: Writer, a: Value, b: Value) -> Value | None:
    """IREE fails on a vector and a batch of matrices."""
    if rank_of(a) == 1 and rank_of(b) > 2:
        return w.Squeeze(w.MatMul(w.Unsqueeze(a, [0]), b), [-2])
    if rank_of(b) == 1 and rank_of(a) > 2:
        return w.Squeeze(w.MatMul(a, w.Unsqueeze(b, [1])), [-1])
    return None


@rule("Gemm")
def gemm(
    w: Writer,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value | list[Value] | None:
    """Without a third operand, IREE ignores alpha."""
    if rank_of(a) != 2 or rank_of(b) != 2:
        return function_body(w)
    is_float = dtype_of(a).is_floating_point()
    if is_float and c and beta and 0 not in (a.shape or ()):
        return None
    product = w.MatMul(w.Transpose(a) if transA else a, w.Transpose(b) if transB else b)
    result = product if alpha == 1 else product * alpha
    return result + c * beta if c and beta else result


@rule("Einsum")
def einsum(w: Writer, *operands: Value, equation: str) -> Value:
    """Multiply the operands in turn, each with a batched product."""
    terms, result = _labels(equation, list(map(rank_of, operands)))
    pairs = [_without_repeats(w, *each) for each in zip(operands, terms, strict=True)]
    x, own = pairs[0]
    for place, (y, other) in enumerate(pairs[1:], 2):
        later = result + "".join(labels for _, labels in pairs[place:])
        x, own = _contracted(
            w, _summed(w, x, own, other + later), _summed(w, y, other, own + later), later
        )
    return _arranged(w, *_summed(w, x, own, result), result)


def _labels(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Return each operand's labels and the result's, with letters in place of an ellipsis."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    spare = "".join(each for each in ascii_letters if each not in equation)
    terms = inputs.split(",")
    counts = [rank - len(term.replace("...", "")) for rank, term in zip(ranks, terms, strict=True)]
    batch = spare[: max(counts)]
    if not arrow:
        result = "..." + "".join(
            sorted(each for each in inputs if each.isalpha() and inputs.count(each) == 1)
        )
    terms = [
        term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, counts, strict=True)
    ]
    return terms, result.replace("...", batch)


_Labelled = tuple[Value, str]


def _without_repeats(w: Writer, x: Value, labels: str) -> _Labelled:
    """Take the diagonal where a label is repeated."""
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) < axis:
            diagonal = w.Where(w.Equal(w.indices(x, first), w.indices(x, axis)), x, 0)
            x, labels = (
                w.reduce("ReduceSum", diagonal, [axis], 0),
                labels[:axis] + labels[axis + 1 :],
            )
    return x, labels


def _summed(w: Writer, x: Value, labels: str, kept: str) -> _Labelled:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return w.reduce("ReduceSum", x, axes, 0) if axes else x, "".join(
        filter(kept.__contains__, labels)
    )


def _arranged(w: Writer, x: Value, labels: str, order: str) -> Value:
    return x if labels == order else w.Transpose(x, perm=list(map(labels.index, order)))


def _contracted(w: Writer, left: _Labelled, right: _Labelled, kept: str) -> _Labelled:
    (a, own), (b, other) = left, right
    batch = "".join(each for each in own if each in other and each in kept)
    depth = "".join(each for each in own if each in other and each not in kept)
    rows = "".join(each for each in own if each not in other)
    columns = "".join(each for each in other if each not in own)

    def sizes(x: Value, labels: str, chosen: str) -> list[Value]:
        return [w.size(x, labels.index(each)) for each in chosen]

    def matrices(x: Value, labels: str, *groups: str) -> Value:
        arranged = _arranged(w, x, labels, batch + "".join(groups))
        if all(len(group) == 1 for group in groups):
            return arranged
        counts = (reduce(w.Mul, sizes(x, labels, group) or [w.constant([1])]) for group in groups)
        return w.Reshape(arranged, w.sizes(*sizes(x, labels, batch), *counts))

    product = w.MatMul(matrices(a, own, rows, depth), matrices(b, other, depth, columns))
    if not len(rows) == len(columns) == 1:
        shape = [w.Shape(product, end=len(batch)), *sizes(a, own, rows), *sizes(b, other, columns)]
        product = w.Reshape(product, w.sizes(*shape))
    return product, batch + rows + columns


@rule("Det")
def determinant(w: Writer, x: Value) -> Value:
    """Eliminate a column at a time, by its largest element. IREE does not pivot."""
    result = w.constant(1, x.dtype)
    for size in range(size_of(x, -1), 0, -1):
        rows, column, top = w.indices(x, -2), w.part(x, 0, 1), w.part(x, 0, 1, -2)
        largest = w.ArgMax(w.Abs(column), axis=-2)
        pivots = w.reduce("ReduceSum", w.Where(w.Equal(rows, largest), x, 0), [-2])
        pivot = w.part(pivots, 0, 1)
        result *= w.Where(w.Equal(largest, 0), pivot, -pivot)
        rest = w.part(w.Where(w.Equal(rows, largest), top, x), 1, size, -2)
        factors = w.part(rest, 0, 1) / w.Where(w.Equal(pivot, 0), 1, pivot)
        x = w.part(rest - factors * pivots, 1, size)
    # IREE fails on a Squeeze here if the batch is dynamic.
    return w.reduce("ReduceSum", result, [-2, -1], 0)
