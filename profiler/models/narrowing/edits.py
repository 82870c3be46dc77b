"""The edits of a graph: to narrow it, to see its activations, and to switch its parts at run time.

Each returns a new graph, and leaves the old one invalid.
"""

from collections.abc import Mapping, Sequence

from iree.compiler import ir

from ...core.arrays import NUMPY_TYPES, Array
from ...emitters import linalg
from ...emitters.builder import Function, Tensor, tensor_type
from ...emitters.epilogue import Operands, after, elementwise
from ...runtime.description import IN_PLACE_STEP
from ..graph.graph import Graph
from ..graph.ir import Op, Value, body_arguments, body_of, functions_of
from ..matching.step_functions import NARROWED_MARK
from ..model import MAIN
from ..planning.precision import Calibration, Form, PrecisionPlan
from ..rewriting.editor import Editor, tidied
from .attention import Attending
from .forms import Narrowed, narrowed
from .groups import Group, Member, Products, groups_in

_ELEMENTS = {NUMPY_TYPES[name]: name for name in ("f32", "bf16", "i8")}


def mark_of(place: int, form: Form) -> str:
    """Name the location of the ops that compute a part in a form."""
    return f"{NARROWED_MARK}{place}:{form}"


def narrow(plan: PrecisionPlan, graph: Graph) -> Graph:
    if not plan.forms:
        return graph
    narrower, names = _Narrower(graph), [part.name for part in plan.parts]
    twins = [name for name in (MAIN, IN_PLACE_STEP) if name in functions_of(graph.module)]
    for groups in [groups_in(graph, name) for name in twins]:
        if [group.name for group in groups] != names:
            continue
        for place, member in _from_the_last(graph, groups):
            if form := plan.forms.get(place):
                calibration = plan.parts[place].calibration
                new = narrower.copy(place, groups[place], member, form, calibration, member.op)
                narrower.editor.replace(member.op.result, new, member.op)
    return tidied(graph)


def expose_activations(places: Sequence[int], graph: Graph) -> Graph:
    """Make `main` return these groups' activations instead, with their channels last."""
    editor, groups = Editor(graph), groups_in(graph)
    function = functions_of(graph.module)[MAIN]
    end, values = body_of(function)[-1], []
    for group in (groups[place] for place in places):
        assert isinstance(group, Products)
        base = editor.typed(group.activation.base, end)
        values.append(editor.emit(lambda f, t, own=group: _activation(f, own, t), [base], end))
    ir.Operation.create(end.name, [], values, loc=end.location, ip=ir.InsertionPoint(end))
    end.erase()
    return _with_only_main(graph)


def with_switches(
    options: Mapping[int, Sequence[Form]],
    calibrations: Mapping[int, Calibration | None],
    graph: Graph,
) -> Graph:
    """Compute these groups in all their forms. `main` takes a further i32 for each, which picks
    the form of that number, or f32 for 0. So one build can try any mixture."""
    narrower, groups = _Narrower(graph), groups_in(graph)
    function = functions_of(graph.module)[MAIN]
    block, kind = function.regions[0].blocks[0], ir.Type.parse("tensor<i32>", function.context)
    switches = {place: block.add_argument(kind, function.location) for place in options}
    for place, member in _from_the_last(graph, groups):
        if place not in options:
            continue
        editor, exact = narrower.editor, member.op.result
        uses = [(use.owner, use.operand_number) for use in exact.uses]
        follower = _following(member.op)
        values = [editor.typed(exact, follower)]
        for form in options[place]:
            calibration = calibrations.get(place) if form == Form.INT8 else None
            copy = narrower.copy(place, groups[place], member, form, calibration, follower)
            values.append(editor.typed(copy, follower))
        picked = editor.emit(_switch, [switches[place], *values], follower)
        picked = editor.cast(picked, exact.type, follower)
        for user, number in uses:
            user.operands[number] = picked
        member.start.location = _marked(member.start, place, Form.F32)
    return _with_only_main(graph)


def _following(op: Op) -> Op:
    ops = body_of(op.parent)
    return ops[ops.index(op) + 1]


def _switch(function: Function, switch: Tensor, *forms: Tensor) -> Tensor:
    def body(scalars: list[str]) -> str:
        number, picked, *others = scalars
        for own, other in enumerate(others, 1):
            is_own = f"arith.cmpi eq, {number}, {function.constant('form', f'{own} : i32')} : i32"
            choice = f"arith.select {function.value('is_own', is_own)}, {other}, {picked} : f32"
            picked = function.value("picked", choice)
        return picked

    shape = forms[0].shape
    inputs = [(switch, range(0)), *((each, range(len(shape))) for each in forms)]
    return elementwise(function, inputs, shape, "f32", body)


def _with_only_main(graph: Graph) -> Graph:
    """Give `main` the type that its body now has, and drop the other entry points."""
    for name, function in functions_of(graph.module).items():
        if name == MAIN:
            ends = body_arguments(function), body_of(function)[-1].operands
            with function.context:
                kind = ir.FunctionType.get(*([value.type for value in each] for each in ends))
                function.attributes["function_type"] = ir.TypeAttr.get(kind)
            for stale in ("arg_attrs", "res_attrs", "tied_operands"):
                if stale in function.attributes:
                    del function.attributes[stale]
        elif "private" not in str(function.attributes.get("sym_visibility")):
            function.erase()
    return tidied(graph)


def _from_the_last(graph: Graph, groups: Sequence[Group]) -> list[tuple[int, Member | Attending]]:
    """In this order, no member's operands have been replaced before its turn."""
    members = [(place, each) for place, group in enumerate(groups) for each in group.members]
    return sorted(members, key=lambda pair: -graph.places[pair[1].op])


def _marked(op: Op, place: int, form: Form) -> object:
    return ir.Location.name(mark_of(place, form), op.location, op.context)


def _activation(function: Function, group: Products, base: Tensor) -> Tensor:
    lhs = linalg.laid_out(function, base, group.activation.layout, group.first.lhs_shape)
    return linalg.swap_last_dims(function, lhs) if group.first.lhs_transposed else lhs


class _Narrower:
    def __init__(self, graph: Graph) -> None:
        self.editor = Editor(graph)
        self._loads: dict[tuple[Value, int], tuple[Array, Value]] = {}

    def _load(self, array: Array, group: Products) -> Value:
        """A group loads its calibration once, so that its members' equal ops can be merged."""
        first = group.members[0].op
        if (key := (first.result, id(array))) not in self._loads:
            kind = tensor_type(array.shape, _ELEMENTS[array.dtype])
            self._loads[key] = array, self.editor.load(array, kind, first)
        return self._loads[key][1]

    def copy(
        self,
        place: int,
        group: Group,
        member: Member | Attending,
        form: Form,
        calibration: Calibration | None,
        before: Op,
    ) -> Value:
        """Add the ops that compute a member's result in a form."""
        location, before.location = before.location, _marked(member.start, place, form)
        if isinstance(member, Attending):
            result = member.copy_in_bf16(self.editor, before)
        else:
            assert isinstance(group, Products)
            result = self._product(group, member, narrowed(member, form, calibration), before)
        before.location = location
        return result

    def _product(self, group: Products, member: Member, own: Narrowed, before: Op) -> Value:
        editor, match = self.editor, member.match
        operation, fused = member.operation, match.operands[2:]
        shape = editor.graph.shape(match.result) or ()

        def write(function: Function, base: Tensor, *others: Tensor) -> Tensor:
            constants = dict(zip(own.constants, others[len(fused) :], strict=True))
            product = own.emit(function, _activation(function, group, base), constants)
            wanted = zip(others, fused, operation.fused_inputs(match.epilogue), strict=False)
            tensors = tuple(linalg.laid_out(function, t, v.layout, w.shape) for t, v, w in wanted)
            given = Operands((), match.epilogue, tensors)
            result = after(function, product, operation.result_dims, given)
            return linalg.laid_out(function, result, match.result_layout, shape)

        values = [editor.typed(view.base, before) for view in (group.activation, *fused)]
        values += [self._load(array, group) for array in own.constants.values()]
        return editor.emit(write, values, before)
