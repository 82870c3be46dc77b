"""Ops that ONNX defines as functions of other ops, replaced by their bodies."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx_ir import Value

from ..writer import UnsupportedError, Writer, array_of, nodes_within


def function_body(w: Writer) -> list[Value] | None:
    """Write the body of the node's function, if ONNX has one, and return its results."""
    if not onnx.defs.has(w.node.op_type, w.opset, w.node.domain):
        return None
    schema = onnx.defs.get_schema(w.node.op_type, w.opset, w.node.domain)
    if not (proto := _definition(w, schema)):
        return None
    definition = onnx.FunctionProto.FromString(proto)
    del definition.output[len(w.node.outputs) :]  # It lists optional ones that it does not compute.
    function = ir.serde.deserialize_function(definition)
    attributes = {
        name: ir.serde.deserialize_attribute(each.default_value)
        for name, each in schema.attributes.items()
        if each.default_value.type
    } | dict(w.node.attributes)
    for node in function.all_nodes():
        for name, each in list(node.attributes.items()):
            if each.ref_attr_name:
                del node.attributes[name]
                if given := attributes.get(each.ref_attr_name):
                    node.attributes[name] = ir.Attr(name, given.type, given.value)
    inputs = [*w.node.inputs, *[None] * len(function.inputs)]
    return inline(w, function.graph, inputs)


def inline(w: Writer, graph: ir.Graph, inputs: Sequence[Value | None]) -> list[Value]:
    """Write copies of a graph's nodes, and return the copies of its results."""
    values = dict(zip(graph.inputs, inputs, strict=False))
    values |= {value: w.constant(array_of(value)) for value in graph.initializers.values()}

    def copy_of(value: Value | None) -> Value | None:
        return value and values.get(value, value)

    def copied(attribute: ir.Attr) -> ir.Attr:
        if attribute.type != ir.AttributeType.GRAPH:
            return attribute
        return ir.AttrGraph(
            attribute.name, attribute.as_graph().clone(allow_outer_scope_values=True)
        )

    for node in graph:
        copy = ir.Node(
            node.domain,
            node.op_type,
            map(copy_of, node.inputs),
            map(copied, node.attributes.values()),
            num_outputs=len(node.outputs),
        )
        if node.meta.get("is_final"):  # A rule wrote it, and may have given it its types.
            copy.meta["is_final"] = True
            for new, old in zip(copy.outputs, node.outputs, strict=True):
                new.type, new.shape = old.type, old.shape
        for inner in nodes_within(copy):
            for place, value in enumerate(inner.inputs):
                inner.replace_input_with(place, copy_of(value))
        values |= zip(node.outputs, w.editor.add(copy, w.node), strict=False)
    return [copy_of(value) or value for value in graph.outputs]


def _definition(w: Writer, schema: onnx.defs.OpSchema) -> bytes:
    fixed = [each for each in schema.function_opset_versions if each <= w.opset]
    if schema.has_function:
        version = max(fixed, default=min(schema.function_opset_versions))
        return bytes(schema.get_function_with_opset_version(version))
    versions = [v for v in schema.context_dependent_function_opset_versions if v <= w.opset]
    if not versions:
        return b""
    if any(value is not None and value.type is None for value in w.node.inputs):
        raise UnsupportedError("the type of one of its inputs is not known")
    types = [ir.serde.serialize_value(v).type if v else onnx.TypeProto() for v in w.node.inputs]
    return bytes(
        schema.get_context_dependent_function_with_opset_version(
            max(versions),
            ir.serde.serialize_node(w.node).SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    )
