"""The ops that IREE is known to lower rightly, each with its types and attributes.

IREE's lowerings ignore what they do not implement, so nothing else may reach it. A form of one of
these ops that IREE gets wrong has a rule, which replaces it before this table is consulted.
"""

from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir import DataType

from .writer import MICROSOFT, UnsupportedError

HALVES = frozenset([DataType.FLOAT16, DataType.BFLOAT16])
_FLOATS = HALVES | {DataType.FLOAT, DataType.DOUBLE}
_SIGNED = frozenset([DataType.INT8, DataType.INT16, DataType.INT32, DataType.INT64])
UNSIGNED = frozenset([DataType.UINT8, DataType.UINT16, DataType.UINT32, DataType.UINT64])
_INTEGERS = _SIGNED | UNSIGNED
TYPES = _FLOATS | _INTEGERS | {DataType.BOOL}
"""The element types that a build can hold."""
_WIDE = _FLOATS | {DataType.INT32, DataType.INT64}
_WINDOW = "kernel_shape strides pads dilations auto_pad"
_NGRAMS = """max_gram_length max_skip_count min_gram_length mode ngram_counts ngram_indexes
    pool_int64s weights"""


@dataclass(frozen=True)
class _Form:
    types: frozenset[DataType]
    """The types that the first input may have."""
    attributes: frozenset[str]
    """Any other attribute has to have its default value."""


def _forms(ops: str, types: frozenset[DataType], attributes: str = "") -> dict[str, _Form]:
    return dict.fromkeys(ops.split(), _Form(types, frozenset(attributes.split())))


_KNOWN = {
    **_forms("Identity Expand Tile Squeeze Unsqueeze Slice Pad Size Where Equal", TYPES),
    **_forms("Concat Flatten Gather GatherElements Interpolate", TYPES, "axis"),
    **_forms("Reshape", TYPES, "allowzero"),
    **_forms("Transpose", TYPES, "perm"),
    **_forms("Split", TYPES, "axis num_outputs"),
    **_forms("Shape", TYPES, "start end"),
    **_forms("Cast", TYPES, "to saturate round_mode"),
    **_forms("ConstantOfShape", TYPES, "value"),
    **_forms("GatherND", TYPES, "batch_dims"),
    **_forms("ScatterElements ScatterND", TYPES, "axis reduction"),
    **_forms("If Loop", TYPES, "then_branch else_branch body"),
    **_forms("SequenceConstruct SequenceAt SequenceInsert SequenceErase SequenceLength", TYPES),
    **_forms(
        "SequenceEmpty SplitToSequence ConcatFromSequence", TYPES, "dtype axis keepdims new_axis"
    ),
    **_forms("Optional OptionalGetElement OptionalHasElement", TYPES, "type"),
    **_forms("And Or Xor Not", frozenset([DataType.BOOL])),
    **_forms("BitwiseAnd BitwiseOr BitwiseXor BitwiseNot", _INTEGERS),
    **_forms("Add Sub Mul", _FLOATS | _INTEGERS),
    **_forms("Div Abs Neg Min Max Clip Relu", _FLOATS | _SIGNED),
    **_forms("Less LessOrEqual Greater GreaterOrEqual", _FLOATS | _SIGNED),
    **_forms("Sqrt Reciprocal Floor Ceil Round Pow Exp Expm1 Log Log1p Erf IsNaN", _FLOATS),
    **_forms("Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh", _FLOATS),
    **_forms("Sigmoid HardSigmoid HardSwish LeakyRelu PRelu", _FLOATS, "alpha beta"),
    **_forms("Gelu", _FLOATS, "approximate"),
    **_forms("Softmax", _FLOATS, "axis"),
    **_forms("LayerNormalization", _FLOATS, "axis epsilon"),
    **_forms("BatchNormalization InstanceNormalization", _FLOATS, "epsilon momentum"),
    **_forms("ReduceSum ReduceProd ReduceMin ReduceMax", _WIDE, "axes keepdims"),
    **_forms("ReduceMean", _FLOATS, "axes keepdims"),
    **_forms("ArgMin ArgMax", _WIDE, "axis keepdims"),
    **_forms("TopK", _WIDE, "axis largest sorted"),
    **_forms("CumSum Range MatMul", _WIDE),
    **_forms("Gemm", _FLOATS, "alpha beta transA transB"),
    **_forms("Einsum", _FLOATS, "equation"),
    **_forms("Conv GroupedConv", _FLOATS, f"{_WINDOW} group"),
    **_forms("ConvTranspose", _FLOATS, f"{_WINDOW} group output_padding"),
    **_forms("MaxPool AveragePool", _FLOATS, f"{_WINDOW} ceil_mode count_include_pad"),
    **_forms("GlobalMaxPool GlobalAveragePool", _FLOATS),
    **_forms("Multinomial", _FLOATS, "dtype sample_size"),
    **_forms("MelWeightMatrix", _SIGNED, "output_datatype"),
    **_forms("TfIdfVectorizer", _SIGNED, _NGRAMS),
    **_forms("RandomUniformLike", TYPES, "dtype"),
}


def is_random(node: ir.Node) -> bool:
    return bool(node.op_type.startswith(("Random", "Bernoulli", "Multinomial", "Dropout")))


def is_known(node: ir.Node, opset: int) -> bool:
    if node.domain or node.op_type not in _KNOWN:
        return False
    return not _unknown_type(node) and not _unknown_attribute(node, opset)


def objection_to(node: ir.Node, opset: int) -> UnsupportedError:
    """Explain why a node is not known."""
    if (dtype := _unknown_type(node)) and dtype not in TYPES:
        return type_refusal(dtype)
    if node.domain == MICROSOFT:
        return UnsupportedError(
            "this op of ONNX Runtime's own is not supported",
            "Export the model without ONNX Runtime's graph optimizations",
        )
    if node.domain or node.op_type not in _KNOWN:
        return UnsupportedError("this op is not supported")
    if dtype:
        return UnsupportedError(f"it is not supported on {dtype.name.lower()}")
    name = _unknown_attribute(node, opset)
    return UnsupportedError(f"it is not supported with {name}={node.attributes[name].value}")


def type_refusal(dtype: DataType) -> UnsupportedError:
    cure = "Export the model with another type there"
    if dtype == DataType.STRING:
        cure = "Turn strings into numbers outside the model"
    return UnsupportedError(f"a build cannot hold tensors of type {dtype.name.lower()}", cure)


def _unknown_type(node: ir.Node) -> DataType | None:
    dtypes = [value.dtype for value in (*node.inputs, *node.outputs) if value and value.dtype]
    if foreign := [dtype for dtype in dtypes if dtype not in TYPES]:
        return foreign[0]
    form = _KNOWN.get(node.op_type)
    return dtypes[0] if form and dtypes and dtypes[0] not in form.types else None


def _unknown_attribute(node: ir.Node, opset: int) -> str:
    for name in sorted(node.attributes.keys() - _KNOWN[node.op_type].attributes):
        declared = onnx.defs.get_schema(node.op_type, opset).attributes.get(name)
        default = declared and declared.default_value
        if not default or not default.type:
            return str(name)
        if ir.serde.deserialize_attribute(default).value != node.attributes[name].value:
            return str(name)
    return ""
