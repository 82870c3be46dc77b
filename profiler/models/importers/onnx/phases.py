"""Making a reference comparable where it takes the phases of a short-time Fourier transform.

The phase of a coefficient that is only rounding error depends on how the sum was ordered.
"""

from contextlib import suppress

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from .plain_editor import PlainEditor
from .rules.signals import stft
from .writer import UnsupportedError, Writer, discard

_FURTHEST_ARCTANGENT = 5


def order_sums_as_builds_do(model: ir.Model) -> None:
    editor = PlainEditor(model, "phases")
    for node in [each for each in model.graph if each.op_type == "STFT" and _gives_phases(each)]:
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
        with suppress(UnsupportedError), Writer(editor, node) as w:
            product = stft(w, *node.inputs, onesided=node.attributes.get_int("onesided", 1))
            node.outputs[0].replace_all_uses_with(product, replace_graph_outputs=True)
            discard(node)


def _gives_phases(node: ir.Node) -> bool:
    near = {node}
    for _ in range(_FURTHEST_ARCTANGENT):
        near |= {user for each in near for user in each.successors()}
    return any(each.op_type == "Atan" for each in near)
