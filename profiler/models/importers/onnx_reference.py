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
_LARGEST_MESSAGE = 2**31 - 2**20


def reference_of(path: Path, calls: Sequence[Sequence[Array]]) -> Reference:
    model, files = load(path)
    is_large = sum(file.stat().st_size for file in files) > _LARGEST_MESSAGE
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
