"""Programs from torch.export."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import ContextCache, FxImporter, FxImporterHooks
from torch.export import ExportedProgram

from ....core.arrays import Array
from ....core.errors import ProfilerError, summary_of
from ....core.sizes import Polynomial, fits
from ....emitters.builder import tensor_type
from ...model import Model, chosen_outputs, logits_of
from ...signature import Input, Point, Sizes, axis_name, point_at
from ...weights import SMALLEST_SET_ASIDE
from ..saving import load_weight, saved
from .decompositions import decomposed
from .last_logits import keep_last_logits
from .recurrent import write_recurrences
from .reference import (
    call_of,
    cuts_for,
    dataflow,
    module_of,
    probed,
    program_of,
    reference,
    to_numpy,
    to_tensor,
    user_inputs,
)
from .resampling import write_interpolations
from .state import examples_of, lifted_state, output_names
from .widening import with_wider_types
from .windows import write_grouped_convolutions

__all__ = [
    "cuts_for",
    "dataflow",
    "declared_inputs",
    "exported",
    "import_model",
    "probed",
    "reference",
    "to_mlir",
    "to_numpy",
    "to_tensor",
]


def exported(model: Any, examples: Sequence[Any]) -> ExportedProgram:
    """Return a program as it is, and traces a module on the example inputs."""
    if isinstance(model, ExportedProgram):
        return model
    if not isinstance(model, torch.nn.Module) or not examples:
        raise ProfilerError(
            "a model is a path, a torch.export program, or a torch.nn.Module with example_inputs."
        )
    try:
        return torch.export.export(model, tuple(map(torch.as_tensor, examples)))
    except Exception as error:  # It runs the user's code.
        raise ProfilerError(f"torch.export cannot trace the model: {summary_of(error)}") from error


def declared_inputs(program: ExportedProgram) -> list[Input]:
    nodes = _tensor_inputs(program)
    return [Input.declared(node.name, _shape(node, nodes)) for node in nodes]


def import_model(
    source: Path | ExportedProgram,
    folder: Path,
    sizes: Sizes,
    function: str | None = None,
    shown: Sequence[str] = (),
    wanted: Sequence[str] = (),
    last_logits: bool = False,
) -> Model:
    """The model keeps the examples that the program was exported with, if they still fit."""
    program = program_of(source)
    nodes, fixed = _tensor_inputs(program), sizes.fix(declared_inputs(program))
    examples = examples_of(program)
    outputs = chosen_outputs(shown or output_names(program), wanted)
    state = {name: output for name, output in lifted_state(program).items() if output in outputs}
    if (
        shown
        or last_logits
        or any(
            name and isinstance(s, int)
            for e in fixed
            for name, s in zip(e.dims, e.shape, strict=True)
        )
    ):
        module = module_of(program, shown)
        if last_logits:
            keep_last_logits(module, outputs[logits_of(outputs)], logits_of(outputs))
        program = _specialized(program, module, dict(zip(nodes, fixed, strict=True)))
    weights: list[Array] = []
    module, node_types = _imported(program, weights, list(outputs.values()) if wanted else ())
    model = replace(saved(module, weights, folder, fixed, node_types), outputs=outputs, state=state)
    sizes_seen: Point = {}
    fit = len(examples) == len(fixed) and all(
        fits(e.shape, x.shape, sizes_seen) for e, x in zip(fixed, examples, strict=True)
    )
    return replace(model, examples=[to_numpy(example) for example in examples] if fit else [])


class _Hooks(FxImporterHooks):  # type: ignore[misc]
    """Sets large weights aside as parameters."""

    def __init__(self, weights: list[Array] | None) -> None:
        self._weights = weights

    def resolve_literal(self, importer: Any, literal: Any, *_: object) -> Any:
        if not torch.is_tensor(literal) or literal.dtype == torch.bool:
            return None
        # The importer would write a resource, which IREE fails to fold if it is of bf16.
        if literal.dtype == torch.bfloat16 and 0 < literal.nbytes < SMALLEST_SET_ASIDE:
            kind = importer._cc.tensor_to_vtensor_type(literal)
            bits = to_numpy(literal).tobytes().hex()
            data = f'dense<"0x{bits}"> : {tensor_type(literal.shape, "bf16")}'
            return ir.Operation.create(
                "torch.vtensor.literal", [kind], [], {"value": ir.Attribute.parse(data)}
            ).result
        if self._weights is None or literal.nbytes < SMALLEST_SET_ASIDE:
            return None
        self._weights.append(to_numpy(literal))
        kind = importer._cc.tensor_to_vtensor_type(literal)
        return load_weight(importer.fx_importer.module, len(self._weights) - 1, kind)


class _NamedLocations(ContextCache):  # type: ignore[misc]
    def get_node_location(self, node: Any) -> Any:
        return ir.Location.name(node.name, context=self._c)


def to_mlir(program: ExportedProgram) -> Any:
    """Return a torch-dialect module whose `main` takes the program's tensors."""
    return _imported(program, None)[0]


def _imported(
    program: ExportedProgram, weights: list[Array] | None, places: Sequence[int] = ()
) -> tuple[Any, dict[str, str]]:
    """Return the module and each node's op. Large weights go to `weights`, if that is given."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = with_wider_types(decomposed(program, weights is not None))
    graph, signature = program.graph, program.graph_signature
    if weights is not None:
        _refuse_state(program)
    # The importer looks for every buffer in the state, and those that aren't persistent are not.
    for name in signature.non_persistent_buffers:
        program.state_dict[name] = program.constants[name]
    results = graph.output_node()
    kinds = [spec.kind.name for spec in signature.output_specs]
    pairs = zip(results.args[0], kinds, strict=True)
    values = [value for value, kind in pairs if kind == "USER_OUTPUT" and value is not None]
    results.args = (tuple([values[place] for place in places] or values),)
    for node in reversed(list(graph.nodes)):
        is_check = node.op == "call_function" and "assert" in str(node.target)
        is_plain_value = node.op == "placeholder" and not torch.is_tensor(node.meta.get("val"))
        if (is_check or is_plain_value) and not node.users:
            graph.erase_node(node)
    graph.eliminate_dead_code()
    importer = FxImporter(hooks=_Hooks(weights))
    importer._cc = _NamedLocations(importer._c, py_attr_tracker=importer._py_attr_tracker)
    importer.import_frozen_program(program)
    write_recurrences(importer.module)
    write_interpolations(importer.module)
    write_grouped_convolutions(importer.module)
    return importer.module, {node.name: str(node.target) for node in graph.nodes}


def _refuse_state(program: ExportedProgram) -> None:
    """A buffer that is both written and read would lose its value between calls."""
    signature = program.graph_signature
    read = {
        spec.target or spec.arg.name
        for spec, node in zip(signature.input_specs, program.graph.nodes, strict=False)
        if node.users
    }
    written = [spec.target for spec in signature.output_specs if "MUTATION" in spec.kind.name]
    if names := [name for name in written if name in read and "num_batches_tracked" not in name]:
        raise ProfilerError(
            f"it updates {', '.join(names[:5])} in place, and a session keeps only state that "
            "starts as zeros. Pass the state in as an input and return it as an output, or call "
            ".eval() before exporting."
        )


def _tensor_inputs(program: ExportedProgram) -> list[Any]:
    return [node for node in user_inputs(program) if torch.is_tensor(node.meta.get("val"))]


def _shape(node: Any, nodes: list[Any]) -> tuple[int | str, ...]:
    """Export forgets what its user called a dimension, so each is named for its first place."""
    places = {
        str(size): axis_name(other.name, axis)
        for other in reversed(nodes)
        for axis, size in reversed(list(enumerate(other.meta["val"].shape)))
    }
    return tuple(int(s) if str(s).isdigit() else places[str(s)] for s in node.meta["val"].shape)


def _specialized(
    program: ExportedProgram, module: Any, inputs: dict[Any, Input]
) -> ExportedProgram:
    """Trace the program again, so that only the dimensions with a range stay dynamic."""
    point, dynamic = point_at(list(inputs.values()), 0.5), torch.export.ShapesCollection()
    point = {each: min(max(size, 2), each.high) for each, size in point.items()}  # Torch fixes a 1.
    tensors = [
        torch.zeros(each.sizes(point), dtype=node.meta["val"].dtype)
        for node, each in inputs.items()
    ]
    for tensor, each in zip(tensors, inputs.values(), strict=True):
        axes = [axis for axis, size in enumerate(each.shape) if isinstance(size, Polynomial)]
        dynamic[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    try:
        return torch.export.export(
            module,
            *call_of(program, tensors),
            dynamic_shapes=dynamic if point else None,
        )
    except (RuntimeError, AssertionError) as error:
        raise ProfilerError(f"it does not run at those sizes: {str(error)[:200]}") from None
