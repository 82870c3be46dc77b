"""ONNX Runtime's forms of attention and rotary embedding, written as the standard ones."""

from collections.abc import Sequence
from functools import reduce
from math import inf
from typing import Any

import numpy as np
from onnx_ir import Value

from ....graph.cached_attention import CACHED_ATTENTION
from ..writer import (
    FLOAT,
    INT32,
    INT64,
    MICROSOFT,
    UnsupportedError,
    Writer,
    padded_inputs,
    rank_of,
    rule,
    size_of,
    static_shape,
)
from .attention import attention, by_head, rotary_embedding, without_heads
from .indexing import tensor_scatter


def _refuse_given(**inputs: object) -> None:
    for name, given in inputs.items():
        if given:
            raise UnsupportedError(f"it is not supported with {name}")


def _rotated(
    w: Writer, x: Value, tables: Sequence[Value], places: Value, interleaved: int, heads: int
) -> Value:
    width = 2 * size_of(tables[0], 1)
    form = {"interleaved": interleaved, "num_heads": heads, "rotary_embedding_dim": width}
    return rotary_embedding(w, x, tables[0], tables[1], places, **form)


@rule("RotaryEmbedding", MICROSOFT)
def rotary(
    w: Writer,
    x: Value,
    places: Value,
    *tables: Value,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Value:
    """A single position is that of the first token."""
    _refuse_given(is_packed_batching=is_packed_batching, scale=scale != 1)
    if rank_of(places) < 2:
        places = w.Unsqueeze(w.count_to(w.size(x, -2)) + places, [0])
    if rotary_embedding_dim:
        tables = tuple(w.part(each, 0, rotary_embedding_dim // 2) for each in tables)
    heads = num_heads or size_of(x, -1) // (2 * size_of(tables[0], 1))
    return _rotated(w, x, tables, places, interleaved, heads)


def _split(w: Writer, x: Value, widths: Sequence[int]) -> list[Value]:
    ends = np.cumsum(widths).tolist()
    return [w.part(x, end - width, end) for width, end in zip(widths, ends, strict=True)]


def _masked_attention(
    w: Writer,
    inputs: Sequence[Value],
    pasts: Sequence[Value | None],
    mask: Value | None,
    bias: Value | None,
    *,
    mask_filter_value: float = -10000,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value]:
    """`mask` has each sequence's end, and then maybe its start, or else a flag for each key."""
    query, key, value = inputs
    if mask:
        mask, keys = w.cast(mask, INT64), w.size(key, 2)
        if rank_of(mask) == 1:
            places = w.count_to(keys + w.size(pasts[0], 2) if pasts[0] else keys)
            batch = w.size(query, 0)
            limits = w.Reshape(mask, w.sizes(w.size(mask, 0) / batch, batch, 1))
            starts = w.reduce("ReduceSum", limits, [0], 0) - w.at(limits, 0)
            is_seen = w.And(w.Less(places, w.at(limits, 0)), w.GreaterOrEqual(places, starts))
        else:
            _refuse_given(**{"a mask of four axes": rank_of(mask) > 3})
            is_seen = w.Greater(mask, 0)
        is_seen = w.Unsqueeze(is_seen, [1] if rank_of(is_seen) == 3 else [1, 2])
        hidden = w.Where(is_seen, w.constant(0, query.dtype), mask_filter_value)
        bias = hidden + bias if bias else hidden
    form: dict[str, Any] = {"scale": scale or None, "is_causal": unidirectional}
    result, *presents, _ = attention(w, query, key, value, bias, *pasts, **form)
    return [without_heads(w, result), *presents]


@rule("MultiHeadAttention", MICROSOFT)
def multi_head(w: Writer, *inputs: Value, num_heads: int, **form: Any) -> list[Value]:
    *given, biases, mask, bias, past_key, past_value, length, beams = padded_inputs(inputs, 10)
    _refuse_given(past_sequence_length=length, cache_indirection=beams, qk=w.node.outputs[3:])
    if not all(given):
        raise UnsupportedError("its keys and values are packed in one input")
    width, heads = size_of(given[0], -1), []
    for place, x in enumerate(given):
        if rank_of(x) == 3:  # Else it has been projected and split in an earlier call.
            start = place * width
            x = by_head(
                w, x + w.part(biases, start, start + size_of(x, 2)) if biases else x, num_heads
            )
        heads.append(x)
    return _masked_attention(w, heads, (past_key, past_value), mask, bias, **form)


@rule("Attention", MICROSOFT)
def projected_attention(
    w: Writer,
    *inputs: Value,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **form: Any,
) -> list[Value]:
    x, weights, biases, mask, past, bias, _ = padded_inputs(inputs, 7)
    _refuse_given(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = w.MatMul(x, weights) + biases if biases else w.MatMul(x, weights)
    parts = _split(w, projected, qkv_hidden_sizes or [size_of(weights, 1) // 3] * 3)
    pasts = [past and w.at(past, place) for place in (0, 1)]
    heads = [by_head(w, each, num_heads) for each in parts]
    result, *presents = _masked_attention(w, heads, pasts, mask, bias, **form)
    if len(w.node.outputs) == 1:
        return [result]
    return [result, w.Concat(*(w.Unsqueeze(each, [0]) for each in presents), axis=0)]


@rule("GroupQueryAttention", MICROSOFT)
def group_query(
    w: Writer,
    *inputs: Value,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    scale: float = 0,
    softcap: float = 0,
    smooth_softmax: int = 0,
    keeps_length: int = 0,
) -> list[Value]:
    """In f32 and without sinks, this is one op that updates its caches. Otherwise the new keys go
    after the whole cache, and a mask hides the part of it that is not in use."""
    *given, past_key, past_value, last, total, cosines, sines, places, bias, sink = padded_inputs(
        inputs, 12
    )
    _refuse_given(attention_bias=bias, output_qk=w.node.outputs[3:])
    _refuse_given(**{"a quantised cache or norms of its own": any(inputs[12:])})
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if not given[1]:
        given = _split(w, given[0], [size_of(given[0], 2) // sum(counts) * n for n in counts])
    new, total = w.size(given[0], 1), w.reshape(w.cast(total, INT64), 1)
    lengths = w.reshape(w.cast(last, INT64), -1, 1) + 1
    starts = w.Where(w.Equal(total, new), 0, lengths - new)  # A first prompt may end in padding.
    positions = starts + w.count_to(new)
    is_fused = given[0].dtype == FLOAT and not sink and smooth_softmax <= 0
    is_plain = is_fused and do_rotary and not (places or rotary_interleaved)
    tables = [cosines, sines] if is_plain and static_shape(cosines) else []
    places = places or positions
    for place in (0, 1) if do_rotary and not tables else ():
        given[place] = _rotated(
            w,
            given[place],
            (cosines, sines),
            places,
            rotary_interleaved,
            counts[place],
        )
    query, *fresh = (by_head(w, x, count) for x, count in zip(given, counts, strict=True))
    pasts = [
        past or w.part(x, 0, 0, 2) for past, x in zip((past_key, past_value), fresh, strict=True)
    ]
    joined = [w.Concat(*pair, axis=2) for pair in zip(pasts, fresh, strict=True)]
    caches, fits, need = _caches(w, pasts, joined, starts, total, keeps_length)
    if is_fused:  # The op clamps its lengths, so any that it would clamp are refused here.
        tests = [w.Greater(lengths, 0), w.LessOrEqual(lengths, total), w.GreaterOrEqual(starts, 0)]
        need += ", and each sequence to end within that"
        if tables:
            tests.append(w.LessOrEqual(starts + new, size_of(cosines, 0)))
            need += f" and its {size_of(cosines, 0)} rotary positions"
        holds = w.reduce("ReduceMin", w.cast(reduce(w.And, tests, fits), INT32), keepdims=0)
        lengths = w.require(w.Greater(holds, 0), need, w.reshape(w.cast(lengths, INT32), -1))
        form = {
            "scale": float(scale),
            "soft_cap": float(softcap),
            "window": max(local_window_size, 0),
        }
        return cached_attention(w, given[0], *caches, *given[1:], lengths, *tables, **form)
    cached, slots = w.size(pasts[0], 2), w.count_to(w.size(joined[0], 2))
    keys = w.Unsqueeze(w.Where(w.Less(slots, cached), slots, slots - cached + starts), [1, 2])
    queries = w.Unsqueeze(positions, [1, 3])
    is_used = w.Or(w.Less(slots, starts), w.GreaterOrEqual(slots, cached))
    tests = [
        w.Unsqueeze(is_used, [1, 2]),
        w.LessOrEqual(keys, w.Min(queries, w.along(lengths - 1, 0, 4))),
    ]
    if local_window_size > 0:
        tests.append(w.Greater(keys, queries - local_window_size))
    mask = w.Where(reduce(w.And, tests), w.constant(0, query.dtype), -inf)
    attended = joined
    if sink or smooth_softmax > 0:  # One more key takes its share of the softmax, and has no value.
        attended = [w.pad(each, [0, 0], [1, 0]) for each in joined]
        mask = w.pad(mask, [0], [1])
        if sink:
            is_sink = w.Equal(w.indices(mask, 3), w.size(joined[0], 2))
            mask = w.Where(is_sink, w.along(sink, 1, 4), mask)
    result = attention(
        w, query, attended[0], attended[1], mask, scale=scale or None, softcap=softcap
    )[0]
    if len(w.node.outputs) == 1:
        return [without_heads(w, result)]
    if caches is joined:
        return [without_heads(w, result), *(w.require(fits, need, each) for each in joined)]
    starts, pairs = w.require(fits, need, starts), zip(caches, fresh, strict=True)
    return [without_heads(w, result), *(tensor_scatter(w, *pair, starts) for pair in pairs)]


def cached_attention(w: Writer, *operands: Value, **form: float) -> list[Value]:
    """Write the op of `operations/cached_attention.py`. Each result is like one operand."""
    results = w.write_many(3, CACHED_ATTENTION, *operands, is_final=True, **form)
    for result, like in zip(results, operands, strict=False):
        result.type, result.shape = like.type, like.shape
    return list(results)


def _caches(
    w: Writer,
    pasts: Sequence[Value],
    joined: Sequence[Value],
    starts: Value,
    total: Value,
    keeps_length: int,
) -> tuple[Sequence[Value], Value, str]:
    """Return the caches to write the new keys to, a condition on the lengths, and its wording.
    A cache grows by the new keys, unless the model declares that it keeps its length."""
    if len(w.node.outputs) == 1:
        fits = w.LessOrEqual(total, w.size(joined[0], 2))
        return joined, fits, "needs total_sequence_length to be at most the number of its keys"
    shapes = pasts[0].shape, w.node.outputs[1].shape
    sizes = [getattr(shape[2], "value", shape[2]) for shape in shapes if shape]
    is_fixed = keeps_length or (len(sizes) == 2 and sizes[0] is not None and sizes[0] == sizes[1])
    caches, cached = pasts if is_fixed else joined, w.size(pasts[0], 2)
    if is_fixed:
        fits, need = w.LessOrEqual(total, cached), "at most the length of its cache"
    else:
        fits, need = w.Equal(total, w.size(joined[0], 2)), "the sum of the past and new lengths"
    if not is_fixed and static_shape(joined[0], slice(1)) == [1]:
        fits = w.And(fits, w.Equal(w.reshape(starts, 1), cached))
        return joined, fits, f"needs its sequence lengths to be {need}"
    is_old = w.Less(w.indices(caches[0], 2), w.along(starts, 0, 4))
    cleared = [w.Where(is_old, cache, 0) for cache in caches]
    return cleared, fits, f"needs total_sequence_length to be {need}"
