"""A Llama with random weights, in the ops and the names of ONNX Runtime GenAI's export."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

_BLOCK, _MICROSOFT = 32, "com.microsoft"


@dataclass(frozen=True)
class Llama:
    """The defaults are the sizes of Llama 3.2 1B, whose head is its table of embeddings."""

    layers: int = 16
    width: int = 2048
    hidden: int = 8192
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128_256
    positions: int = 8192
    is_int4: bool = True

    def save(self, path: Path) -> Path:
        model = _Writer(self).model()
        ir.save(model, path, external_data=f"{path.name}.data")
        return path


class _Writer:
    def __init__(self, sizes: Llama) -> None:
        self._sizes, self._random = sizes, np.random.default_rng(0)
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": 21, _MICROSOFT: 1}, name="main")
        self._depth = sizes.width // sizes.heads

    def model(self) -> ir.Model:
        sizes = self._sizes
        ids = self._input("input_ids", ir.DataType.INT64, "sequence_length")
        mask = self._input("attention_mask", ir.DataType.INT64, "total_sequence_length")
        count = self._op("ReduceSum", mask, np.array([1]), keepdims=0)
        lengths = self._op("Sub", count, np.array([1]))
        total = self._op("Gather", self._op("Shape", mask), np.array(1))
        places = [self._op("Cast", each, to=ir.DataType.INT32) for each in (lengths, total)]
        rates = 1e4 ** -np.linspace(0, 1, self._depth // 2, endpoint=False, dtype=np.float32)
        angles = np.arange(sizes.positions, dtype=np.float32)[:, None] * rates
        places += [self._constant(np.cos(angles)), self._constant(np.sin(angles))]
        table = self._weights(sizes.vocabulary, sizes.width)
        if sizes.is_int4:
            rows = self._op("Reshape", table[0], np.array([sizes.vocabulary, -1]))
            x = self._op("GatherBlockQuantized", rows, ids, table[1], block_size=_BLOCK)
        else:
            x = self._op("Gather", table[0], ids)
        normed = self._op("SimplifiedLayerNormalization", x, self._gain(), epsilon=1e-5)
        for layer in range(sizes.layers):
            normed, x = self._added(x, self._attention(normed, layer, places))
            gate, up = (self._linear(normed, sizes.hidden, sizes.width) for _ in range(2))
            gated = self._op("Mul", self._op("Mul", gate, self._op("Sigmoid", gate)), up)
            normed, x = self._added(x, self._linear(gated, sizes.width, sizes.hidden))
        logits = self._product(normed, table, sizes.vocabulary, sizes.width)
        self._graph.outputs.insert(
            0, self._named(logits, "logits", "sequence_length", sizes.vocabulary)
        )
        return ir.Model(self._graph, ir_version=10)

    def _attention(self, x: ir.Value, layer: int, places: list[ir.Value]) -> ir.Value:
        sizes, parts = self._sizes, (f"{layer}.key", f"{layer}.value")
        packed = self._linear(x, (sizes.heads + 2 * sizes.key_heads) * self._depth, sizes.width)
        shape = sizes.key_heads, "past_sequence_length", "kv_cache_dim"
        pasts = [
            self._input(f"past_key_values.{part}", ir.DataType.FLOAT, *shape) for part in parts
        ]
        form = {"num_heads": sizes.heads, "kv_num_heads": sizes.key_heads, "do_rotary": 1}
        mixed, *presents = self._ops(
            3, "GroupQueryAttention", packed, None, None, *pasts, *places, **form
        )
        for part, value in zip(parts, presents, strict=True):
            shape = sizes.key_heads, "total_sequence_length", "kv_cache_dim"
            self._graph.outputs.append(self._named(value, f"present.{part}", *shape))
        return self._linear(mixed, sizes.width, sizes.width)

    def _added(self, x: ir.Value, more: ir.Value) -> tuple[ir.Value, ir.Value]:
        results = self._ops(
            4, "SkipSimplifiedLayerNormalization", x, more, self._gain(), epsilon=1e-5
        )
        results[1].name = results[2].name = ""
        return results[0], results[3]

    def _linear(self, x: ir.Value, rows: int, depth: int) -> ir.Value:
        return self._product(x, self._weights(rows, depth), rows, depth)

    def _product(self, x: ir.Value, weights: list[ir.Value], rows: int, depth: int) -> ir.Value:
        if not self._sizes.is_int4:
            return self._op("MatMul", x, self._op("Transpose", weights[0], perm=[1, 0]))
        form = {"K": depth, "N": rows, "bits": 4, "block_size": _BLOCK, "accuracy_level": 4}
        return self._op("MatMulNBits", x, *weights, **form)

    def _weights(self, rows: int, depth: int) -> list[ir.Value]:
        """Return a matrix, or its nibbles and their scales. It keeps a signal's size."""
        if not self._sizes.is_int4:
            centred = self._random.random((rows, depth), np.float32) - np.float32(0.5)
            return [self._constant(centred * np.float32(2 * depth**-0.5))]
        nibbles = self._random.integers(0, 256, (rows, depth // _BLOCK, _BLOCK // 2), np.uint8)
        centred = self._random.random((rows, depth // _BLOCK), np.float32) - np.float32(0.5)
        return [self._constant(nibbles), self._constant(centred * np.float32(depth**-0.5 / 2))]

    def _gain(self) -> np.ndarray:
        return 0.5 + self._random.random(self._sizes.width, np.float32)

    def _input(self, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
        self._graph.inputs.append(value := ir.val(name, dtype, ["batch_size", *shape]))
        return value

    def _named(self, value: ir.Value, name: str, *shape: int | str) -> ir.Value:
        value.name, value.dtype = name, ir.DataType.FLOAT
        value.shape = ir.Shape(["batch_size", *shape])
        return value

    def _constant(self, array: np.ndarray) -> ir.Value:
        value = ir.val(f"weight{len(self._graph.initializers)}", const_value=ir.tensor(array))
        self._graph.register_initializer(value)
        return value

    def _op(self, op: str, *inputs: object, **attributes: object) -> ir.Value:
        return self._ops(1, op, *inputs, **attributes)[0]

    def _ops(self, count: int, op: str, *inputs: object, **attributes: object) -> list[ir.Value]:
        values = [self._constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
        is_own = op.startswith(("Skip", "Group")) or op in ("MatMulNBits", "GatherBlockQuantized")
        node = ir.node(
            op, values, attributes, domain=_MICROSOFT if is_own else "", num_outputs=count
        )
        self._graph.append(node)
        return list(node.outputs)
