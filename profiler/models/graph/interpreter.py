"""Running a part of a model in numpy: to fold constants, and to check what replaces it.

It follows the ops as they are written. With the matchers it shares only the parsing of index maps
and reductions, and the analysis of sizes.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from iree.compiler import ir

from ...core.arrays import Array
from ...core.sizes import Size, Variable, value_at
from ...measure.verify import widened
from ..weights import parameter_of
from .affine import ATTENTION, linear_maps, loop_sizes, plain_loop
from .cached_attention import is_cached_attention, operation_of
from .expressions import UnreadableError, reduction_of
from .graph import Graph
from .ir import (
    Op,
    Value,
    body_arguments,
    body_of,
    defining_op,
    element_of,
    integer_attribute,
    predicate_of,
    producer,
    resource_bytes,
    splat_literal,
    values_read,
)
from .scalars import REDUCERS, apply_scalar_op, dtype_of, scalar_of
from .sizes import RESHAPES
from .whole_ops import is_kept_whole, operation_at, tensors_of


class Interpreter:
    """Computes values from those that are given. An op that it cannot run raises
    `NotImplementedError`."""

    def __init__(
        self,
        graph: Graph,
        given: Mapping[Value, Array] | None = None,
        sizes: Mapping[Variable, int] | None = None,
    ) -> None:
        self._graph = graph
        self._known = dict(given or {})
        self._sizes = sizes or {}

    def array(self, value: Value) -> Array:
        return self.arrays([value])[0]

    def arrays(self, values: Sequence[Value]) -> list[Array]:
        """Compute values, dropping each intermediate result after its last use."""
        order = self._needed(values)
        last_use = {each: step for step, (_, read) in enumerate(order) for each in read}
        passing = {needed for needed, _ in order}.difference(values)
        for step, (needed, read) in enumerate(order):
            self._known[needed] = self._compute(needed)
            for each in passing.intersection(read):
                if last_use[each] == step:
                    del self._known[each]
        return [np.asarray(self._known[value]) for value in values]

    def _needed(self, values: Sequence[Value]) -> list[tuple[Value, list[Value]]]:
        """Return the tensors to compute, in order, each with the tensors that it reads."""
        found: dict[Value, list[Value]] = {}
        waiting = list(values)
        while waiting:
            each = waiting.pop()
            if each in self._known or each in found:
                continue
            if (op := producer(each)) is None or op not in self._graph.places:
                raise NotImplementedError("an argument")
            read = values_read(op) if op.name != "tensor.reshape" else [op.operands[0]]
            found[each] = [v for v in read if isinstance(v.type, ir.RankedTensorType)]
            waiting += found[each]
        return sorted(found.items(), key=lambda item: self._graph.places[defining_op(item[0])])

    def _get(self, value: Value) -> Array:
        if value in self._known:
            return np.asarray(self._known[value])
        if (literal := splat_literal(value)) is not None:
            return scalar_of(literal, element_of(value))
        if (size := self._graph.sizes.integer(value)) is not None:
            return np.array(value_at(size, self._sizes), dtype_of(element_of(value)))
        if (op := producer(value)) is None:
            raise NotImplementedError("an argument")
        return self._scalar_op(op, list(map(self._get, op.operands)))

    def _static(self, sizes: Iterable[Size] | None) -> list[int]:
        if sizes is None:
            raise NotImplementedError("an unknown size")
        return [value_at(size, self._sizes) for size in sizes]

    def _lists(self, op: Op, *names: str, first: int = 1) -> list[list[int]]:
        if (lists := self._graph.sizes.mixed(op, *names, first=first)) is None:
            raise NotImplementedError("an unknown size")
        return list(map(self._static, lists))

    def _window(self, op: Op, first: int) -> tuple[slice, ...]:
        lists = self._lists(op, "static_offsets", "static_sizes", "static_strides", first=first)
        return tuple(
            slice(at, at + size * step, step) for at, size, step in zip(*lists, strict=True)
        )

    def _compute(self, value: Value) -> Array:
        op, dtype = defining_op(value), dtype_of(element_of(value))
        shape = self._static(self._graph.shape(value))
        if (literal := splat_literal(value)) is not None:
            return np.broadcast_to(scalar_of(literal, element_of(value)), shape)
        if op.name in ("arith.constant", "util.global.load"):
            data = self._data(op, dtype).reshape(shape)
            return data << 4 >> 4 if element_of(value) == "i4" else data
        if op.name == "tensor.empty":
            return np.broadcast_to(np.zeros((), dtype), shape)
        if op.name.partition(".")[0] in ("arith", "math"):
            return self._scalar_op(op, list(map(self._get, op.operands)))
        if op.name in ("tensor.concat", "tensor.from_elements"):
            parts = [np.atleast_1d(self._get(each)) for each in op.operands]
            along = integer_attribute(op, "dim") if op.name == "tensor.concat" else 0
            return np.concatenate(parts, along).reshape(shape)
        if not len(op.operands):
            raise NotImplementedError(op.name)
        source = self._get(op.operands[0])
        if op.name in (*RESHAPES, "util.optimization_barrier"):
            return source.reshape(shape)
        if op.name == "tensor.extract_slice":
            return source[self._window(op, 1)].reshape(shape)
        if op.name == "tensor.insert_slice":
            whole, window = self._get(op.operands[1]).copy(), self._window(op, 2)
            whole[window] = source.reshape(whole[window].shape)
            return whole
        if op.name == "tensor.pad":
            margins = list(zip(*self._lists(op, "static_low", "static_high"), strict=True))
            return np.pad(source, margins, constant_values=self._get(body_of(op)[-1].operands[0]))
        if is_kept_whole(op):
            arrays = list(map(self._get, tensors_of(op)))
            case = operation_at(op, [each.shape for each in arrays]).case_of("", arrays)
            return case.expected[value.result_number].astype(dtype)
        if op.name == "linalg.pack":
            return _packed(op, source, shape)
        if op.name == "linalg.softmax":
            return _softmax(source, integer_attribute(op, "dimension"))
        if op.name == ATTENTION:
            return self._attention(op).astype(dtype)
        if is_cached_attention(op):
            arrays = list(map(self._get, op.operands))
            operation = operation_of(op, [each.shape for each in arrays])
            return operation.case_of("", arrays).expected[value.result_number].astype(dtype)
        if op.name.startswith("linalg."):
            return self._structured(op, value.result_number)
        raise NotImplementedError(op.name)

    def _data(self, op: Op, dtype: np.dtype[Any]) -> Array:
        holder, name = op, "value"
        if op.name == "util.global.load":
            holder, name = self._graph.globals[op.attributes["global"].value], "initial_value"
            if parameter := parameter_of(holder):
                data = self._graph.weights.bytes_of(*parameter)
                if data is not None and element_of(op.result) == "i4":
                    data = np.stack([data, data >> 4], -1).reshape(-1)
                if data is None or data.size != prod(op.result.type.shape) * dtype.itemsize:
                    raise NotImplementedError("a parameter")
                return data.view(dtype)
        attribute = holder.attributes.get(name)
        if not isinstance(attribute, ir.DenseElementsAttr):
            # The bindings give a resource no class of its own.
            if str(attribute).startswith("dense_resource") and (blob := resource_bytes(holder)):
                return np.frombuffer(blob, dtype)
            raise NotImplementedError("a constant")
        if dtype.kind not in "Vb" and element_of(op.result) != "i4":
            return np.asarray(attribute).view(dtype)
        text = str(attribute).removeprefix("dense<").rpartition("> : ")[0]
        if text.startswith('"0x'):
            data = np.frombuffer(bytes.fromhex(text[3:-1]), dtype)
            if data.size != len(attribute):
                raise NotImplementedError("packed bits")
            return data
        element = element_of(op.result)
        literals = re.findall(r"[^\[\], ]+", text)
        return np.resize([scalar_of(each, element) for each in literals], len(attribute))

    def _over_loops(self, op: Op) -> tuple[list[Array], list[int]]:
        """Return each operand with an axis for each loop, of size 1 where it does not vary."""
        maps, arrays = linear_maps(op), list(map(self._get, op.operands))
        known = loop_sizes(maps, [array.shape for array in arrays]) if maps else None
        sizes, views = self._static(known), []
        for array, indices in zip(arrays, maps or (), strict=True):
            strides = [0] * len(sizes)
            for (terms, _), stride in zip(indices, array.strides, strict=True):
                for loop, coefficient in terms:
                    strides[loop] += coefficient * stride
            start = array[tuple(slice(constant, None) for _, constant in indices)]
            shape = [size if stride else 1 for size, stride in zip(sizes, strides, strict=True)]
            views.append(np.lib.stride_tricks.as_strided(start, shape, strides, writeable=False))
        return views, sizes

    def _structured(self, op: Op, result: int) -> Array:
        views, sizes = self._over_loops(op)
        place = len(views) - len(op.results) + result
        loops = [plain_loop(index) for index in (linear_maps(op) or ())[place]]
        kept = [loop for loop in loops if loop is not None]
        reduced = [loop for loop, size in enumerate(sizes) if loop not in kept and size != 1]
        values = dict(zip(body_arguments(op), views, strict=False))

        def get(value: Value) -> Array:
            if value in values:
                return values[value]
            inner = producer(value)
            if inner is None or inner.parent != op:
                return self._get(value)
            if inner.name == "linalg.index":
                loop = integer_attribute(inner, "dim")
                shape = [size if each == loop else 1 for each, size in enumerate(sizes)]
                values[value] = np.arange(sizes[loop]).reshape(shape)
            else:
                values[value] = self._scalar_op(inner, list(map(get, inner.operands)))
            return values[value]

        yielded = body_of(op)[-1].operands[result]
        if reduced:
            try:
                term, combiner = reduction_of(op, yielded, place)
            except UnreadableError:
                raise NotImplementedError("a reduction") from None
            step = producer(term)
            if combiner.startswith("arith.add") and step and step.name.startswith("arith.mul"):
                total = _sum_of_products(
                    get(step.operands[0]), get(step.operands[1]), sizes, reduced
                )
            else:
                terms = np.broadcast_to(get(term), sizes)
                wide = np.float64 if combiner == "arith.addf" else terms.dtype
                total = REDUCERS[combiner].reduce(terms, tuple(reduced), wide, keepdims=True)
            whole = REDUCERS[combiner](total, views[place]).astype(views[place].dtype)
        else:
            whole = get(yielded)
        whole = np.broadcast_to(
            whole, [1 if i in reduced else size for i, size in enumerate(sizes)]
        )
        order = [*kept, *(loop for loop in range(len(sizes)) if loop not in kept)]
        return whole.transpose(order).reshape(self._get(op.operands[place]).shape)

    def _scalar_op(self, op: Op, arguments: list[Array]) -> Array:
        if op.name == "tensor.extract":
            return np.asarray(arguments[0][tuple(arguments[1:])])
        if op.name in ("arith.extui", "arith.uitofp") and element_of(op.operands[0]) == "i4":
            arguments = [arguments[0] & 15]
        attribute = splat_literal(op.results[0]) or predicate_of(op)
        return apply_scalar_op(op.name, arguments, element_of(op.results[0]), attribute)

    def _attention(self, op: Op) -> Array:
        (query, key, value, scale, *masks, _), sizes = self._over_loops(op)
        loops = [[plain_loop(index) for index in each] for each in linear_maps(op) or ()]
        along_d, along_keys = (
            [
                loop
                for loop in range(len(sizes))
                if loop in first and loop in second and loop not in loops[-1]
            ]
            for first, second in (loops[:2], loops[1:3])
        )
        if len(body_of(op)) > 1 or len(along_keys) != 1:
            raise NotImplementedError("a change to the scores")
        scores = _sum_of_products(query, key, sizes, along_d) * scale
        for mask in masks:
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        whole = _sum_of_products(_softmax(scores, along_keys[0]), value, sizes, along_keys)
        kept = [loop for loop in loops[-1] if loop is not None]
        whole = whole.transpose([*kept, *along_d, *along_keys])
        return np.broadcast_to(whole.reshape(whole.shape[: len(kept)]), [sizes[i] for i in kept])


def _softmax(x: Array, axis: int) -> Array:
    with np.errstate(all="ignore"):
        powers = np.exp(widened(x) - widened(x).max(axis, keepdims=True))
        return np.asarray(powers / powers.sum(axis, keepdims=True)).astype(x.dtype)


def _sum_of_products(left: Array, right: Array, sizes: list[int], reduced: list[int]) -> Array:
    """Contract two operands. Integers wrap, as they do in the model."""
    factors = [each.reshape(each.shape or [1] * len(sizes)) for each in (left, right)]
    operands: list[Any] = []
    is_integer = left.dtype.kind in "iu"
    limit = prod(float(abs(each.astype(np.float64)).max()) for each in factors) if is_integer else 0
    is_exact_in_f64 = limit * prod(sizes[loop] for loop in reduced) < 2**53
    for each in factors:
        wide = (
            each.astype(np.float64 if is_exact_in_f64 else np.int64)
            if is_integer
            else widened(each)
        )
        operands += [wide.squeeze(), [loop for loop, size in enumerate(each.shape) if size != 1]]
    varying = {*operands[1], *operands[3]}
    kept = sorted(varying - set(reduced))
    total = np.einsum(*operands, kept, optimize=True)
    total = total * prod(sizes[loop] for loop in reduced if loop not in varying)
    total = np.asarray(total).astype(np.int64) if is_integer else np.asarray(total)
    return total.reshape([size if loop in kept else 1 for loop, size in enumerate(sizes)])


def _packed(op: Op, source: Array, shape: list[int]) -> Array:
    """Run linalg.pack. It must pad with zeros, as our own packing does."""
    tiles = dict(
        zip(op.attributes["inner_dims_pos"], op.attributes["static_inner_tiles"], strict=True)
    )
    padding = [(0, -size % tiles.get(dim, 1)) for dim, size in enumerate(source.shape)]
    if len(op.operands) > 2 and scalar_of(
        splat_literal(op.operands[2]) or "1", element_of(op.result)
    ):
        raise NotImplementedError("a padding value")
    padded = np.pad(source, padding) if any(high for _, high in padding) else source
    split = padded.reshape(
        [n for d, s in enumerate(padded.shape) for n in (s // tiles.get(d, 1), tiles.get(d, 1))]
    )
    outer = list(op.attributes.get("outer_dims_perm") or range(source.ndim))
    inner = [*tiles, *(dim for dim in range(source.ndim) if dim not in tiles)]
    return split.transpose([*(2 * dim for dim in outer), *(2 * dim + 1 for dim in inner)]).reshape(
        shape
    )
