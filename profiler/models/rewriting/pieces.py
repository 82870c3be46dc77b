"""Putting recipes in the place of a model's ops."""

from collections.abc import Sequence
from functools import cache

from ...core.program import Program
from ...core.sizes import highest
from ...core.target import Target
from ...recipes.base import recipe_of
from ...recipes.config import Config, Dispatch
from ...recipes.programs import Piece, StoredOperand, emit_piece
from ..graph.graph import Graph, View
from ..graph.ir import Value, element_of
from ..matching.match import Match
from .channels_last import sink_transposes
from .editor import Editor


def piece_of(graph: Graph, match: Match, views: Sequence[View] = ()) -> Piece:
    """Describe a match to the recipes. `views` say where its operands are, if they have moved."""
    operands = tuple(
        StoredOperand(
            graph.shape(view.base) or (),
            element_of(view.base),
            view.layout,
            place in match.in_place or (place in match.strided and _is_strided(view)),
        )
        for place, view in enumerate(views or match.operands)
    )
    shape = graph.shape(match.result) or ()
    return Piece(
        match.operation,
        match.epilogue,
        operands,
        shape,
        match.result_layout,
        tuple(graph.shape(value) or () for value in match.further_results),
    )


def put_pieces(
    graph: Graph, configs: Sequence[tuple[Match, Config]], target: Target
) -> list[Program]:
    """Replace the matches in program order, so that each reads through the transposes that earlier
    ones left. Return each one's program."""
    editor, emit = Editor(graph), cache(emit_piece)
    # An op's hash changes with its operands, and a value's does not.
    places = {match.result: place for place, (match, _) in enumerate(configs)}
    replaced = {value for match, _ in configs for op in match.ops for value in op.results}
    programs: dict[int, Program] = {}
    moved: dict[Value, Value] = {}
    ours: set[Value] = set()
    for op, value in [(each, value) for each in graph.ops for value in each.results]:
        if value in places:
            match, config = configs[places[value]]
            views = [
                _nearest(
                    graph,
                    View(moved.get(view.base, view.base), view.layout),
                    place in match.in_place,
                    place in match.strided and _reads_strides(match, config),
                )
                for place, view in enumerate(match.operands)
            ]
            piece = piece_of(graph, match, views)
            programs[places[value]] = program = emit(piece, config, target)
            arguments = [editor.typed(view.base, op) for view in views]
            result, *further = editor.splice(
                program.mlir, arguments + editor.values_of(piece.variables, op), op
            )
            ours.update(view.base for view in graph.origins(graph.dense_view(result)))
            moved[match.result] = editor.replace(match.result, result, op)
            for old, new in zip(match.further_results, further, strict=True):
                moved[old] = editor.replace(old, new, op)
        elif value not in replaced and ours and (sunk := sink_transposes(editor, op, ours)):
            ours.add(sunk[0])
            moved[op.result] = sunk[1]
    return [programs[place] for place in range(len(configs))]


def _reads_strides(match: Match, config: Config) -> bool:
    recipe, images = recipe_of(config), [match.operands[place] for place in sorted(match.strided)]
    widths = [highest(view.layout.shape[-1]) for view in images]
    dispatch = Dispatch(match.operation, config)
    return recipe.reads_parts(dispatch, widths) if images[1:] else recipe.reads_layouts


def _is_strided(view: View) -> bool:
    return view.layout.is_contiguous_along(-1) and not view.layout.is_dense


def _nearest(graph: Graph, view: View, is_read_in_place: bool, may_be_strided: bool) -> View:
    """Return the earliest value that holds the operand as the kernel wants it."""
    if not is_read_in_place:
        earliest = graph.origins(view)[::-1] if may_be_strided else []
        found = next((each for each in earliest if each.layout.is_contiguous_along(-1)), None)
        return found if found and _is_strided(found) else graph.whole_origin(view) or view
    origins = graph.origins(view)
    dense = [each for each in origins if each.layout.is_dense and graph.is_whole(each)]
    alike = [each for each in origins if each.layout.axes[-1] == view.layout.axes[-1]]
    return max(reversed(dense + alike), key=lambda each: (origins.index(each), each in dense))
