"""Running an ONNX model as its users do."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from ....core.arrays import Array
from ....core.errors import ProfilerError, quoted, summary_of
from ....measure.verify import distance
from ...dataflow import Dataflow, Probe, Step, stabilizing_cuts
from ...samples import Reference, nudged
from .files import fed_inputs, load, show_values
from .random_ops import draws_as_held, replace_random_ops
from .writer import array_of, nodes_within

_QUANTIZING = re.compile("Quantize|QLinear|QGemm|NBits")
# A quantised model's floats are moved by a few of their last places, as another order of summing
# would move them. A right build is within a few times the change that this makes, or the floor.
_JITTER, _JITTERED_RUNS, _SPREADS_ALLOWED, _LEAST_SPREAD = 2.0**-20, 2, 3, 0.005
# The places, among each op's inputs, of the weights and of their zero point.
_INTEGER_PRODUCTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul"), (1, 3)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (3, 5)),
    "MatMulIntegerToFloat": (1, 5),
}
_LARGE_TENSOR, _MOST_JITTERED_BYTES = 1 << 16, 2**31


def reference(path: Path, calls: Sequence[Sequence[Array]]) -> Reference:
    model, is_large = _loaded(path)
    name, outputs = _run(model, calls)
    if is_large or not any(_QUANTIZING.search(node.op_type) for node in model.graph.all_nodes()):
        return Reference(name, outputs)
    random, spreads = np.random.default_rng(0), np.zeros((len(calls), len(outputs[0])))

    def jittered(array: Array) -> Array:
        if array.dtype != np.float32:
            return array
        return np.asarray(array * (1 + _JITTER * random.uniform(-1, 1, array.shape)), np.float32)

    for _ in range(_JITTERED_RUNS):
        for value in model.graph.initializers.values():
            if (array := array_of(value)) is not None and array.size > 4:
                value.const_value = ir.tensor(jittered(array))
        moved = [list(map(jittered, arrays)) for arrays in calls]
        apart = _run(model, moved, lambda place, own: list(map(distance, own, outputs[place])))[1]
        spreads = np.fmax(spreads, apart)
    # A short call may see no rounding flip by chance, so the calls share what they saw.
    allowed = np.maximum(_SPREADS_ALLOWED * spreads.max(0), _LEAST_SPREAD).tolist()
    return Reference(name, outputs, [allowed] * len(calls))


def plain_outputs(path: Path, arrays: Sequence[Array]) -> list[Array]:
    return _run(_loaded(path)[0], [arrays])[1][0]


def dataflow(path: Path) -> Dataflow:
    graph, steps = load(path)[0].graph, dict[str, Step]()
    for node in (each for each in graph if each.op_type != "Constant"):
        read = (value for each in (node, *nodes_within(node)) for value in each.inputs)
        step = Step(
            f"{quoted(node.name)}, a {node.op_type}",
            [value.name for value in read if value and value.name],
            is_tensor="Sequence" not in node.op_type.removesuffix("At"),
        )
        steps |= {value.name: step for value in node.outputs if value.name}
    return Dataflow(steps, [value.name or "" for value in graph.outputs])


def probed(path: Path, calls: Sequence[Sequence[Array]], probe: Probe) -> list[list[Array]]:
    model = _loaded(path)[0]
    graph, values = model.graph, ir.convenience.create_value_mapping(model.graph)
    for value in graph.initializers.values() if probe.is_nudged else ():
        if (array := array_of(value)) is not None and array.size > 4:
            value.const_value = ir.tensor(nudged(array), value.dtype)
    for name in probe.cuts:
        graph.inputs.append(given := ir.val(f"{name}/given", ir.DataType.FLOAT))
        for reader, place in values[name].uses():
            reader.replace_input_with(place, given)
    if probe.shown:
        show_values(graph, [*(value.name or "" for value in graph.outputs), *probe.shown])
    return _run(model, calls)[1]


def cuts_for(path: Path, arrays: Sequence[Array]) -> list[str]:
    return stabilizing_cuts(dataflow(path), partial(probed, path), arrays)


def _loaded(path: Path) -> tuple[ir.Model, bool]:
    """Return the model as it is to be run, and whether it is too large to run several times."""
    model, files = load(path)
    replace_random_ops(model, draws_as_held)
    for graph in model.graphs():
        _make_weights_unsigned(graph)
    return model, sum(file.stat().st_size for file in files) > _MOST_JITTERED_BYTES


def _make_weights_unsigned(graph: ir.Graph) -> None:
    """Without VNNI, ONNX Runtime's sums of unsigned times signed bytes saturate. Those of two
    unsigned bytes are exact."""
    for node in graph:
        places = _INTEGER_PRODUCTS.get(node.op_type, ())
        inputs = [*node.inputs, *[None] * 5]
        signed = [a for a in (array_of(inputs[p]) for p in places) if a is not None]
        if [array.dtype for array in signed] != [np.int8, np.int8]:
            continue
        lhs_zero = inputs[4 if node.op_type == "MatMulIntegerToFloat" else 2]
        makers = [each.op_type for each in (node, *node.predecessors())]
        is_dynamic = any(each.startswith("DynamicQuantize") for each in makers)
        if is_dynamic or (lhs_zero and lhs_zero.dtype == ir.DataType.UINT8):
            for place, array in zip(places, signed, strict=True):
                moved = ir.tensor(np.asarray(array.view(np.uint8) ^ np.uint8(128)))
                value = ir.val(f"{node.outputs[0].name}/unsigned{place}", const_value=moved)
                graph.register_initializer(value)
                node.replace_input_with(place, value)


def _run(
    model: ir.Model,
    calls: Sequence[Sequence[Array]],
    kept: Callable[[int, list[Array]], list[Any]] = lambda place, outputs: outputs,
) -> tuple[str, list[list[Any]]]:
    """Return the name of the runtime that ran the model, and what is `kept` of each call."""
    names, problem = [each.name for each in fed_inputs(model.graph)], None

    def each_call(runtime: Any) -> list[list[Any]]:
        feeds = enumerate(dict(zip(names, arrays, strict=True)) for arrays in calls)
        return [kept(at, list(map(np.asarray, runtime.run(None, feed)))) for at, feed in feeds]

    if find_spec("onnxruntime"):
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False  # An output would keep all of its arena.
        try:
            with TemporaryDirectory() as folder:
                source = Path(folder, "model.onnx")
                # Weights inside the file would be copied three times on their way.
                ir.save(model, source, external_data="weights", size_threshold_bytes=_LARGE_TENSOR)
                session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
                return "ONNX Runtime", each_call(session)
        except Exception as error:  # Its errors have no type in common.
            problem = error
    try:  # ONNX Runtime lacks some types and the newest opsets.
        outputs = each_call(ReferenceEvaluator(ir.to_proto(model)))
    except Exception as error:
        raise ProfilerError(
            f"its own runtime does not run it: {summary_of(problem or error)}"
        ) from None
    return "ONNX's reference implementation", outputs
