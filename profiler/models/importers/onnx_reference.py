"""Running an ONNX model as its users do."""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from ...core.arrays import Array
from ...core.errors import ProfilerError, summary_of
from ...measure.verify import distance
from ..samples import Reference
from .onnx_files import load, real_inputs

_QUANTIZING = re.compile("Quantize|QLinear|QGemm|NBits")
# A quantised model's reals are moved by a few of their last places, as other sums would move
# them. Its right builds are within a few times the change that this makes, or within the floor.
_JITTER, _JITTERED_RUNS, _SPREADS_ALLOWED, _LEAST_SPREAD = 2.0**-20, 2, 3, 0.005
# The places of lhs's zero point, if it has one, of the weights and of theirs.
_INTEGER_PRODUCTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (2, 1, 3)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (2, 3, 5)),
    "MatMulIntegerToFloat": (4, 1, 5),
    "DynamicQuantizeMatMul": (-1, 1, 3),
}
_LARGEST_MESSAGE = 2**31 - 2**20


def reference_of(path: Path, calls: Sequence[Sequence[Array]]) -> Reference:
    model, files = load(path)
    is_large = sum(file.stat().st_size for file in files) > _LARGEST_MESSAGE
    _make_weights_unsigned(model.graph)
    name, outputs = run(model, calls, path if is_large else None)
    if is_large or not any(_QUANTIZING.search(node.op_type) for node in model.graph.node):
        return Reference(name, outputs)
    random, spreads = np.random.default_rng(0), np.zeros((len(calls), len(outputs[0])))

    def jittered(array: Array) -> Array:
        noise = (
            1 + _JITTER * random.uniform(-1, 1, array.shape) if array.dtype == np.float32 else None
        )
        return array if noise is None else (array * noise).astype(np.float32)

    for _ in range(_JITTERED_RUNS):
        for tensor in model.graph.initializer:
            if tensor.data_type == TensorProto.FLOAT and prod(tensor.dims) > 4:
                tensor.CopyFrom(
                    numpy_helper.from_array(jittered(numpy_helper.to_array(tensor)), tensor.name)
                )
        moved = run(model, [list(map(jittered, arrays)) for arrays in calls])[1]
        apart = [list(map(distance, *pair)) for pair in zip(moved, outputs, strict=True)]
        spreads = np.fmax(spreads, apart)
    # A short call may see no flip by chance, so the calls share what they saw.
    allowed = np.maximum(_SPREADS_ALLOWED * spreads.max(0), _LEAST_SPREAD).tolist()
    return Reference(name, outputs, [allowed] * len(calls))


def _make_weights_unsigned(graph: Any) -> None:
    """Without VNNI, ONNX Runtime's sums of unsigned by signed bytes saturate. Those of two
    unsigned ones are exact."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    dynamic = {node.output[0] for node in graph.node if node.op_type == "DynamicQuantizeLinear"}

    def element(name: str) -> int:
        return int(constants[name].data_type) if name in constants else 0

    for node in graph.node:
        if node.op_type not in _INTEGER_PRODUCTS:
            continue
        lhs_zero, *places = _INTEGER_PRODUCTS[node.op_type]
        names = [*node.input, *[""] * 5]
        is_unsigned = (
            names[0] in dynamic or lhs_zero < 0 or element(names[lhs_zero]) == TensorProto.UINT8
        )
        if is_unsigned and {element(names[place]) for place in places} == {TensorProto.INT8}:
            for place in places:
                moved = numpy_helper.to_array(constants[names[place]]).view(np.uint8) ^ np.uint8(
                    128
                )
                node.input[place] = f"{node.output[0]}/unsigned{place}"
                graph.initializer.append(
                    numpy_helper.from_array(np.asarray(moved), node.input[place])
                )


def run(
    model: Any, calls: Sequence[Sequence[Array]], path: Path | None = None
) -> tuple[str, list[list[Array]]]:
    """What ran it, and each call's outputs."""
    names, problem = [each.name for each in real_inputs(model.graph)], None
    feeds = [dict(zip(names, arrays, strict=True)) for arrays in calls]
    if find_spec("onnxruntime"):
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        try:
            session = onnxruntime.InferenceSession(
                path or model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
            return "ONNX Runtime", [
                list(map(np.asarray, session.run(None, feed))) for feed in feeds
            ]
        except Exception as error:  # Its errors have no type in common.
            problem = error
    try:  # ONNX Runtime lacks some types and the newest opsets.
        evaluator = ReferenceEvaluator(model)
        return "ONNX's reference implementation", [
            list(map(np.asarray, evaluator.run(None, feed))) for feed in feeds
        ]
    except Exception as error:
        raise ProfilerError(
            f"its own runtime does not run it: {summary_of(problem or error)}"
        ) from None
