"""Attention and rotary embedding."""

from math import inf

from onnx_ir import DataType, Value

from ..writer import Writer, dtype_of, rank_of, rule, size_of, static_shape


@rule("Attention")
def attention(
    w: Writer,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value]:
    """Decompose Attention, since ONNX's own definition needs static shapes and cannot fuse."""
    is_flat, dtype = rank_of(query) == 3, dtype_of(query)
    if is_flat:
        query = by_head(w, query, q_num_heads)
        key, value = (by_head(w, each, kv_num_heads) for each in (key, value))
    first_query = w.constant([0], DataType.INT64)
    if past_key and past_value:
        key, value = w.Concat(past_key, key, axis=2), w.Concat(past_value, value, axis=2)
        first_query = w.size(past_key, 2)
    heads, queries, keys = size_of(query, 1), w.size(query, 2), w.size(key, 2)
    products = w.MatMul(query, w.Transpose(_repeated(w, key, heads), perm=[0, 1, 3, 2]))
    scaled = products * (size_of(query, 3) ** -0.5 if scale is None else scale)
    capped = w.Tanh(scaled / softcap) * softcap if softcap else scaled

    columns, conditions = w.count_to(keys), []
    if lengths:
        lengths = w.reshape(lengths, -1, 1, 1, 1)
        first_query = lengths - queries
        conditions.append(w.Less(columns, lengths))
    rows = w.Unsqueeze(w.count_to(queries), [1]) + first_query
    if is_causal or right_window_size >= 0:
        conditions.append(w.LessOrEqual(columns, rows if is_causal else rows + right_window_size))
    if left_window_size >= 0:
        conditions.append(w.GreaterOrEqual(columns, rows - left_window_size))
    biases = [w.Where(each, w.constant(0, dtype), -inf) for each in conditions]
    if mask:
        biases.append(_mask_as_bias(w, mask, key))
    scores = capped + sum(biases[1:], biases[0]) if biases else capped

    logits = w.cast(scores, DataType(softmax_precision or dtype))
    sees_no_key = w.Equal(w.reduce("ReduceMax", logits, [-1]), -inf)
    weights = w.cast(w.Where(sees_no_key, 0, w.Softmax(logits)), dtype)
    result = w.MatMul(weights, _repeated(w, value, heads))
    result = without_heads(w, result) if is_flat else result
    return [result, key, value, (scaled, capped, scores, weights)[qk_matmul_output_mode]]


def by_head(w: Writer, x: Value, heads: int) -> Value:
    return w.Transpose(w.reshape(x, 0, 0, heads, size_of(x, 2) // heads), perm=[0, 2, 1, 3])


def without_heads(w: Writer, x: Value) -> Value:
    return w.reshape(w.Transpose(x, perm=[0, 2, 1, 3]), 0, 0, size_of(x, 1) * size_of(x, 3))


def _repeated(w: Writer, x: Value, heads: int) -> Value:
    """Repeat each head of keys or values for the queries' heads that share it."""
    if size_of(x, 1) == heads:
        return x
    groups = w.Expand(w.Unsqueeze(x, [2]), [1, 1, heads // size_of(x, 1), 1, 1])
    return w.Reshape(groups, w.Concat(w.size(x, 0), [heads], w.size(x, 2), w.size(x, 3), axis=0))


def _mask_as_bias(w: Writer, mask: Value, key: Value) -> Value:
    """A mask that is shorter than the keys hides the keys past its end."""
    if mask.dtype == DataType.BOOL:
        mask = w.Where(mask, w.constant(0, key.dtype), -inf)
    covered, keys = static_shape(mask, slice(-1, None)), static_shape(key, slice(2, 3))
    if covered and keys and covered < keys:
        return w.Pad(mask, [0, keys[0] - covered[0]], -inf, [-1])
    return mask


@rule("RotaryEmbedding")
def rotary_embedding(
    w: Writer,
    x: Value,
    cosines: Value,
    sines: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    """Decompose the op, since ONNX's own definition crashes IREE if the length is dynamic."""
    is_flat = rank_of(x) == 3
    width = size_of(x, -1) // num_heads if is_flat else size_of(x, -1)
    heads = w.reshape(x, 0, 0, num_heads, width) if is_flat else x
    rotated = rotary_embedding_dim or width
    half = rotated // 2
    part = w.part(heads, 0, rotated) if rotated < width else heads
    tables = [w.Gather(table, positions) if positions else table for table in (cosines, sines)]
    tables = [w.Unsqueeze(table, [2 if is_flat else 1]) for table in tables]
    if interleaved:
        part, half = w.reshape(part, 0, 0, 0, half, 2), 1
        tables = [w.Unsqueeze(table, [-1]) for table in tables]
    cosines, sines = (w.Concat(table, table, axis=-1) for table in tables)
    swapped = w.Concat(-w.part(part, half, 2 * half), w.part(part, 0, half), axis=-1)
    result = part * cosines + swapped * sines
    if interleaved:
        result = w.reshape(result, 0, 0, 0, rotated)
    if rotated < width:
        result = w.Concat(result, w.part(heads, rotated, width), axis=-1)
    return w.reshape(result, 0, 0, size_of(x, -1)) if is_flat else result
