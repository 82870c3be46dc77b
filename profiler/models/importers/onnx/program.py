"""From an ONNX file to MLIR."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ....core.errors import ProfilerError, quoted
from ...model import Model, chosen_outputs, logits_of
from ...signature import Input, Sizes, axis_name, ranges_of
from .decoders import is_decoder, mark_fixed_caches, with_total_length
from .files import fed_inputs, load, show_values
from .hidden_sizes.following import spell_out_sizes
from .implied import implied_sizes
from .inference import forget_sizes
from .known import TYPES, type_refusal
from .last_logits import keep_last_logits
from .lowering import is_weight, lower
from .priming import primed_inputs
from .projections import join_projections
from .random_ops import fresh_draws, replace_random_ops
from .reference import cuts_for, dataflow, probed, reference
from .rules.broadcasting import mark_dynamic_broadcasts
from .rules.quantizing import NIBBLES
from .symbolic import follow_sizes
from .to_mlir import saved_as_mlir
from .writer import MICROSOFT

__all__ = ["cuts_for", "dataflow", "import_model", "primed_inputs", "probed", "reference"]

# IREE lowers the ops of this opset and later ones.
_OLDEST_OPSET = 17


def import_model(
    path: Path,
    folder: Path,
    sizes: Sizes,
    function: str | None,
    shown: Sequence[str],
    wanted: Sequence[str],
    last_logits: bool = False,
) -> Model:
    model, files = load(path)
    _refuse_other_types("input", fed_inputs(model.graph))
    inputs = _fix_shapes(model, sizes)
    if shown:
        show_values(model.graph, shown)
    results = list(model.graph.outputs)
    outputs = chosen_outputs([each.name or "" for each in results], wanted)
    model.graph.outputs.clear()
    model.graph.outputs.extend(results[place] for place in outputs.values())
    if last_logits:
        keep_last_logits(model.graph, list(outputs).index(logits_of(outputs)))
    _refuse_other_types("output", model.graph.outputs)
    for step in (passes.RemoveInitializersFromInputsPass(), passes.InlinePass()):
        step(model)
    node_types = {node.name or "": node.op_type for node in model.graph.all_nodes()}
    _move_unofficial_ops(model)
    _widen_nibbles(model)
    join_projections(model)
    _set_weights_aside(model)
    _name_values_apart(model)
    model = _upgraded(model)
    if is_decoder(model.graph) and ranges_of(inputs):
        limits = follow_sizes(model, inputs)
        inputs[0] = replace(inputs[0], limits=(*inputs[0].limits, *limits))
    else:
        spell_out_sizes(model, inputs)
    mark_dynamic_broadcasts(model, inputs)
    replace_random_ops(model, fresh_draws)
    lower(model)
    imported = saved_as_mlir(model, folder, inputs, node_types)
    return replace(imported, files=tuple(files), outputs=outputs)


def _refuse_other_types(role: str, values: Sequence[ir.Value]) -> None:
    for value in values:
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            raise ProfilerError(
                f"its {role} {quoted(value.name)} is a {value.type}, and a build takes and gives "
                "only tensors. Export the model with tensors in its place."
            )
        if value.dtype and value.dtype not in TYPES:
            raise ProfilerError(f"its {role} {quoted(value.name)}: {type_refusal(value.dtype)}")


def _fix_shapes(model: ir.Model, sizes: Sizes) -> list[Input]:
    def declared_input(value: ir.Value) -> Input:
        shape = [
            size if isinstance(size, int) and size >= 0 else getattr(size, "value", None)
            for size in value.shape or ()
        ]
        name = value.name or ""
        return Input.declared(
            name, [axis_name(name, axis) if s is None else s for axis, s in enumerate(shape)]
        )

    graph = model.graph
    declared = list(map(declared_input, fed_inputs(graph)))
    sizes = with_total_length(sizes, graph, declared)
    if missing := sizes.missing(declared):
        implied = {k: v for k, v in implied_sizes(model, declared).items() if k in missing}
        sizes = replace(sizes, dims={**sizes.dims, **implied})
    fixed = sizes.fix(declared)
    if fixed != declared:
        mark_fixed_caches(graph, fixed)
        for value, each in zip(fed_inputs(graph), fixed, strict=True):
            dims = zip(each.shape, each.dims, strict=True)
            value.shape = ir.Shape([size if isinstance(size, int) else name for size, name in dims])
        forget_sizes(graph)  # The exporter may have recorded the sizes that it traced with.
    return fixed


def _move_unofficial_ops(model: ir.Model) -> None:
    """ONNX Runtime writes two norms in ONNX's own domain, where they would stop an upgrade."""
    for node in model.graph.all_nodes():
        is_norm = not node.domain and node.op_type.endswith("LayerNormalization")
        if is_norm and not onnx.defs.has(node.op_type, model.opset_imports.get("", 0)):
            node.domain = MICROSOFT
            model.opset_imports.setdefault(MICROSOFT, 1)


def _widen_nibbles(model: ir.Model) -> None:
    """Store 4-bit constants in bytes."""
    for value in (each for graph in model.graphs() for each in graph.initializers.values()):
        if value.const_value is None or (dtype := value.const_value.dtype) not in NIBBLES:
            continue
        for user in value.consumers():
            if user.op_type == "GatherBlockQuantized":
                user.attributes.add(ir.AttrInt64("was_nibbles", 1))
            elif user.op_type == "QuantizeLinear":  # Its zero point's type says where to saturate.
                user.attributes.add(ir.AttrInt64("output_dtype", dtype))
        value.dtype = NIBBLES[dtype]
        value.const_value = ir.tensor(value.const_value.numpy().astype(NIBBLES[dtype].numpy()))


def _set_weights_aside(model: ir.Model) -> None:
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if value.const_value is not None and is_weight(value.const_value):
                model.graph.inputs.append(graph.initializers.pop(name))
    passes.NameFixPass()(model)  # Two subgraphs may have used one name.


def _name_values_apart(model: ir.Model) -> None:
    """Two branches may use one name, and ONNX's inference then gives one the other's shapes."""
    for number, graph in enumerate(list(model.graphs())[1:]):
        results = (value for node in graph for value in node.outputs)
        for place, value in enumerate([*graph.inputs, *graph.initializers.values(), *results]):
            if value.name:  # ONNX's builders of function bodies parse only plain names.
                value.name = f"subgraph{number}_value{place}"


def _upgraded(model: ir.Model) -> ir.Model:
    opset = model.opset_imports.get("", _OLDEST_OPSET)
    # The converter would drop the batch from the inputs of the oldest Scan.
    if opset < _OLDEST_OPSET and not (opset < 9 and any(n.op_type == "Scan" for n in model.graph)):
        with suppress(RuntimeError):  # Some ops have no upgrade, and may be taken as they are.
            proto = onnx.version_converter.convert_version(ir.to_proto(model), _OLDEST_OPSET)
            upgraded = ir.serde.deserialize_model(proto)
            for old, new in zip(model.graph.inputs, upgraded.graph.inputs, strict=False):
                new.const_value = old.const_value
            for node in upgraded.graph.all_nodes():
                if node.op_type == "Resize" and opset < 11:  # The converter gives it new defaults.
                    node.attributes.add(
                        ir.AttrString("coordinate_transformation_mode", "asymmetric")
                    )
                    node.attributes.add(ir.AttrString("nearest_mode", "simple"))
            return upgraded
    return model
