"""Applying the rules to a model, its subgraphs and its functions, until IREE can take each node."""

import inspect
from collections.abc import Sequence
from functools import cache
from itertools import count

import onnx_ir as ir
from onnx_ir import Value
from onnx_ir.passes import common as passes

from ....core.arrays import Array
from ....core.errors import ProfilerError, quoted
from ...spilling import Spill
from ...weights import SMALLEST_SET_ASIDE
from .inference import contradicts, evaluated, folded, forget_sizes, infer_node, refine
from .known import is_known, is_random, objection_to
from .rules.functions import function_body
from .writer import EVERY_OP, RULES, UnsupportedError, Writer, discard, full_name, nodes_within

_signature = cache(inspect.signature)


def lower(model: ir.Model) -> None:
    """Rewrite the model in place, and infer its shapes."""
    lowering = _Lowering(model)
    # Only inference over the whole model follows dynamic sizes through the ops that compute them,
    # so a rule may have to wait for a later pass.
    while True:
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        if not lowering.run_pass():
            break
    if lowering.refusals:
        raise ProfilerError(lowering.refusals[0])


def is_weight(tensor: ir.TensorProtocol) -> bool:
    """Weights become inputs that keep their value, since ONNX's tools copy a model's constants."""
    is_number = tensor.dtype not in (ir.DataType.BOOL, ir.DataType.STRING)
    return is_number and tensor.nbytes >= SMALLEST_SET_ASIDE


def _last_resort(writer: Writer) -> Sequence[Value]:
    """Replace a node that has no rule and that IREE is not known to lower rightly."""
    if (arrays := evaluated(writer.node, writer.opset)) is not None:
        return list(map(writer.constant, arrays))
    if (results := function_body(writer)) is not None:
        return results
    raise objection_to(writer.node, writer.opset)


class _Lowering:
    def __init__(self, model: ir.Model) -> None:
        self._model, self.opset = model, model.opset_imports.get("", 0)
        self.refusals: list[str] = []
        self._numbers, self._spill = count(), Spill()
        self._written: dict[object, Sequence[Value]] = {}
        self._changed: set[Value] = set()
        self._op_types = {node.name: full_name(node) for node in model.graph.all_nodes()}

    def run_pass(self) -> bool:
        """Visit every node, and return whether any was replaced."""
        self.refusals, self._written, self._changed, has_replaced = [], {}, set(), False
        passes.RemoveUnusedNodesPass()(self._model)
        for node in self._model.graph.all_nodes():
            self._visit(node)
            has_replaced |= node.graph is None
        return has_replaced

    def new_name(self) -> str:
        return f"lowered/{next(self._numbers)}"

    def add(self, node: ir.Node, before: ir.Node) -> Sequence[Value]:
        """Insert a node unless an equal one was written, and return its lowered results."""
        is_unique = nodes_within(node) or is_random(node)
        form = [node] if is_unique else [repr(each) for each in node.attributes.values()]
        key = (before.graph, node.op_type, node.meta.get("is_final"), *node.inputs, *form)
        if key in self._written and len(self._written[key]) == len(node.outputs):
            node.resize_inputs(0)
            return self._written[key]
        for inner in (node, *nodes_within(node)):
            inner.name = before.name
            for value in inner.outputs:
                value.name = self.new_name()
        before.prepend(node)
        infer_node(node, self.opset)
        self._written[key] = self._visit(node)
        return self._written[key]

    def constant(self, array: Array, user: ir.Node) -> Value:
        # A file's own weights are mapped already, and are read-only.
        array = self._spill.kept(array) if array.flags.writeable else array
        tensor = ir.Tensor(array, name=self.new_name())
        kind = ir.TensorType(tensor.dtype)
        value = Value(name=tensor.name, type=kind, shape=tensor.shape, const_value=tensor)
        if is_weight(tensor):
            self._model.graph.inputs.append(value)
            return value
        key = (user.graph, array.dtype, array.shape, array.tobytes())
        if key not in self._written and user.graph is not None:
            user.graph.register_initializer(value)
            self._written[key] = [value]
        return self._written[key][0]

    def _visit(self, node: ir.Node) -> Sequence[Value]:
        if not self._changed.isdisjoint(node.inputs):
            before = [(value.type, value.shape) for value in node.outputs]
            infer_node(node, self.opset)
            if before != [(value.type, value.shape) for value in node.outputs]:
                self._changed.update(node.outputs)
        try:
            results = None if node.meta.get("is_final") else self._replacement(node)
        except UnsupportedError as error:
            op_type = self._op_types.get(node.name, full_name(node))
            through = "" if op_type == full_name(node) else f"it needs a {node.op_type}, and "
            self.refusals.append(
                f"its node {quoted(node.name)}, a {op_type}, cannot be imported: {through}{error}"
            )
            results = None
        if results is None:
            return list(node.outputs)
        pairs = zip(node.outputs, results, strict=False)
        replaced = [self._replace(node, old, new) if new else old for old, new in pairs]
        discard(node)
        return replaced

    def _replacement(self, node: ir.Node) -> Sequence[Value | None] | None:
        writer = Writer(self, node)
        if (arrays := folded(node, self.opset)) is not None:
            return [writer.constant(array) for array in arrays]
        attributes = {name: each.value for name, each in node.attributes.items()}
        names = [full_name(node)] if node.domain else [EVERY_OP, node.op_type]
        with writer:
            for rule in (each for name in names for each in RULES.get(name, ())):
                try:
                    _signature(rule).bind(writer, *node.inputs, **attributes)
                except TypeError as error:
                    raise UnsupportedError(f"its form is not known ({error})") from None
                if (results := rule(writer, *node.inputs, **attributes)) is not None:
                    return [results] if isinstance(results, Value) else results
            return None if is_known(node, self.opset) else _last_resort(writer)

    def _replace(self, node: ir.Node, old: Value, new: Value) -> Value:
        if contradicts(old.shape, new.shape):  # ONNX's inference is wrong for some pools.
            shape = new.shape
            forget_sizes(self._model.graph)
            new.shape = shape
        if old.is_graph_output():
            new = Writer(self, node).copy(new, like=new)
            new.name = old.name
        new.type = new.type or old.type
        if new.const_value is None:
            refine(new, old.shape)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._changed.add(new)
        return new
