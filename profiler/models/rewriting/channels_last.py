"""Keeping our layout through the ops that are left to IREE.

An op that reads a transposed value is changed to read the value itself, and its result is
transposed instead. The next piece then reads the untransposed value, and the transpose is dead.
"""

from collections.abc import Callable, Container
from functools import cache

from iree.compiler import ir

from ...core.sizes import variables_of
from ...emitters import linalg
from ...emitters.builder import tensor_type
from ..graph.affine import LinearIndex, linear_maps, plain_loop
from ..graph.graph import Graph, View
from ..graph.ir import Op, Value, body_of, element_of, name_of_producer, values_read
from .editor import Editor

_MOVED = ("tensor.concat", "tensor.pad", "tensor.extract_slice")
_LISTS = ("static_low", "static_high", "static_offsets", "static_sizes", "static_strides")


def sink_transposes(editor: Editor, op: Op, ours: Container[Value]) -> tuple[Value, Value] | None:
    """Rewrite an op that reads one of `ours`, the values that have their channels last. Return its
    result in that layout, and the value that replaces its old result."""
    graph = editor.graph
    if len(op.results) != 1 or variables_of((graph.shape(op.result) or ())[1:2]):
        return None
    is_generic = (
        op.name == "linalg.generic"
        and graph.is_elementwise(op)
        and not graph.copied_view(op.result)
    )
    if not (is_generic or op.name in _MOVED) or len(graph.shape(op.result) or ()) not in (3, 4, 5):
        return None
    rank, read = op.result.type.rank, [v for v in values_read(op) if graph.shape(v)]
    order = [0, *range(2, rank), 1]

    def origin(value: Value) -> View:
        layout = graph.dense_view(value).layout.grouped([axis] for axis in order)
        return graph.whole_origin(View(value, layout)) or View(value, layout)

    def is_transposed(value: Value) -> bool:
        if len(graph.shape(value) or ()) != rank:
            return False
        plain = graph.whole_origin(graph.dense_view(value))
        return (
            origin(value).base in ours
            and origin(value).layout.is_dense
            and not (plain and plain.layout.is_dense)
        )

    @cache
    def moved(value: Value) -> Value:
        view = origin(value)
        if name_of_producer(value) == "tensor.empty":
            return editor.emit(lambda f: f.empty(view.layout.shape, element_of(value)), [], op)
        return editor.emit(
            lambda f, t: linalg.laid_out(f, t, view.layout, view.layout.shape),
            [editor.typed(view.base, op)],
            op,
        )

    if not any(map(is_transposed, read)) or not _is_plain(graph, op, rank):
        return None
    shape, twin = graph.shape(op.result) or (), op.clone(ir.InsertionPoint(op)).operation
    with op.context:
        if is_generic:
            _permute_generic(twin, order, rank, moved, graph)
        else:
            _permute_lists(twin, order, moved)
        twin.result.set_type(
            ir.Type.parse(tensor_type([shape[a] for a in order], element_of(op.result)))
        )
    twin.move_before(op)  # Past what was added for its operands.
    graph.learn(twin)
    back = [order.index(axis) for axis in range(rank)]
    restored = editor.emit(lambda f, t: linalg.transpose(f, t, back), [twin.result], op)
    return twin.result, editor.replace(op.result, restored, op)


def _is_plain(graph: Graph, op: Op, rank: int) -> bool:
    """The channels' sizes and offsets must be static, so that dynamic ones keep their order."""
    if op.name == "linalg.generic":
        maps = linear_maps(op) or [()]
        return [plain_loop(index) for index in maps[-1]] == list(range(rank))
    lists = (list(op.attributes[name]) for name in _LISTS if name in op.attributes)
    if any(ir.ShapedType.is_dynamic_size(each) for own in lists for each in own[1:2]):
        return False
    is_uniform = op.name != "tensor.pad" or len(body_of(op)) == 1
    return is_uniform and all(len(graph.shape(v) or ()) in (0, rank) for v in op.operands)


def _permute_generic(
    op: Op, order: list[int], rank: int, moved: Callable[[Value], Value], graph: Graph
) -> None:
    """Give the new order to the op's loops, and to each operand of full rank."""

    def text(index: LinearIndex) -> str:
        return " + ".join([*(f"d{loop} * {step}" for loop, step in index[0]), str(index[1])])

    loops, maps = ", ".join(f"d{loop}" for loop in order), []
    for place, indices in enumerate(linear_maps(op) or ()):
        if len(indices) == rank:
            op.operands[place] = moved(op.operands[place])
            indices = tuple(indices[axis] for axis in order)
        maps.append(f"affine_map<({loops}) -> ({', '.join(map(text, indices))})>")
    op.attributes["indexing_maps"] = ir.Attribute.parse(f"[{', '.join(maps)}]")
    for inner in body_of(op):
        if inner.name == "linalg.index":
            loop = order.index(inner.attributes["dim"].value)
            inner.attributes["dim"] = ir.Attribute.parse(f"{loop} : i64")
        elif inner.name == "tensor.extract" and len(graph.shape(inner.operands[0]) or ()) == rank:
            source, *position = inner.operands
            for place, value in enumerate([moved(source), *(position[axis] for axis in order)]):
                inner.operands[place] = value


def _permute_lists(op: Op, order: list[int], moved: Callable[[Value], Value]) -> None:
    for place, value in enumerate(op.operands):
        if isinstance(value.type, ir.RankedTensorType):
            op.operands[place] = moved(value)
    for name in _LISTS:
        if name in op.attributes:
            values = list(op.attributes[name])
            op.attributes[name] = ir.DenseI64ArrayAttr.get([values[axis] for axis in order])
    if op.name == "tensor.concat":
        op.attributes["dim"] = ir.Attribute.parse(
            f"{order.index(op.attributes['dim'].value)} : i64"
        )
