"""A graph that grows a node at a time, and knows its values from ONNX Runtime."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

DYNAMIC = "n"
Feed = dict[str, np.ndarray]
_LARGEST_COUNT, _LARGEST_VALUE = 200_000, 1e3


class UnsuitableError(Exception):
    """The step does not apply to its operand, so another is drawn."""


@dataclass(frozen=True)
class Value:
    name: str
    samples: tuple[np.ndarray, ...]
    """It has one array for each of the graph's feeds."""

    @property
    def shape(self) -> list[int | None]:
        """A dynamic size is None."""
        sizes = zip(*(each.shape for each in self.samples), strict=True)
        return [own[0] if len(set(own)) == 1 else None for own in sizes]

    @property
    def rank(self) -> int:
        return self.samples[0].ndim

    def size(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank or (size := self.shape[axis]) is None:
            raise UnsuitableError
        return size


class Graph:
    def __init__(self, seed: int) -> None:
        self.pick, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: Feed = {}
        self.inputs: list[Value] = []
        self.dynamic_sizes: list[int] = []
        """Each feed has one of these sizes. A static graph has none."""

    def floats(self, *shape: int) -> np.ndarray:
        return self._numbers.uniform(-1, 1, shape).astype(np.float32)

    def add_input(self, shape: list[int | None]) -> Value:
        sizes = self.dynamic_sizes or [0]
        samples = tuple(self.floats(*(each or size for each in shape)) for size in sizes)
        self.inputs.append(Value(f"x{len(self.inputs)}", samples))
        return self.inputs[-1]

    def __call__(self, op: str, *operands: Any, **attributes: Any) -> Value:
        """Add a node. An operand is a value, a constant, or None where it is left out."""
        names = [self._name_of(each) for each in operands]
        node = helper.make_node(op, names, [f"v{len(self.nodes)}"], **attributes)
        values = [each for each in dict.fromkeys(names) if each and each not in self.weights]
        given = {each.name: each for each in operands if isinstance(each, Value)}
        model = self._model([node], [given[name] for name in values], node.output)
        try:
            samples = [each[0] for each in run_source(model, feeds_of(list(given.values())))]
        except Exception as error:  # ONNX Runtime's errors have no common class.
            raise UnsuitableError from error
        for each in samples:
            if not 0 < each.size <= _LARGEST_COUNT or not np.all(abs(each) < _LARGEST_VALUE):
                raise UnsuitableError
        result = Value(node.output[0], tuple(samples))
        # ONNX Runtime's pools can differ from ONNX's own shapes, and then it refuses what follows.
        inferred = onnx.shape_inference.infer_shapes(model).graph.output[0].type.tensor_type.shape
        for size, dimension in zip(result.shape, inferred.dim, strict=False):
            if dimension.dim_value not in (0, size):
                raise UnsuitableError
        self.nodes.append(node)
        return result

    def model(self, outputs: list[Value]) -> onnx.ModelProto:
        return self._model(self.nodes, self.inputs, [each.name for each in outputs])

    def _name_of(self, operand: Any) -> str:
        if operand is None or isinstance(operand, Value):
            return operand.name if operand else ""
        array = np.asarray(operand)
        name = f"w{len(self.weights)}"
        self.weights[name] = array.astype(np.float32) if array.dtype == np.float64 else array
        return name

    def _model(self, nodes: list[Any], inputs: list[Value], outputs: Any) -> onnx.ModelProto:
        def described(value: Value) -> onnx.ValueInfoProto:
            element = helper.np_dtype_to_tensor_dtype(value.samples[0].dtype)
            unknown = DYNAMIC if value.name.startswith("x") else None
            return helper.make_tensor_value_info(
                value.name, element, [size or unknown for size in value.shape]
            )

        used = dict.fromkeys(name for node in nodes for name in node.input if name in self.weights)
        graph = helper.make_graph(
            nodes,
            "random",
            [described(each) for each in inputs],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [numpy_helper.from_array(self.weights[name], name) for name in used],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def feeds_of(values: list[Value]) -> list[Feed]:
    names = [each.name for each in values]
    arrays = zip(*(each.samples for each in values), strict=True)
    return [dict(zip(names, own, strict=True)) for own in arrays]


def run_source(model: onnx.ModelProto, feeds: list[Feed]) -> list[list[np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [session.run(None, feed) for feed in feeds]
