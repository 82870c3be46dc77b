"""Programs from torch.export."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from iree.compiler.extras.fx_importer import FxImporter
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_unflatten

from ...core.arrays import NUMPY_TYPES, Array
from ...core.errors import ProfilerError, summary_of
from ..signature import Input, Sizes, axis_name
from .mlir_module import inputs_of, save
from .torch_decompositions import decomposed


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu().contiguous()
    is_bf16 = tensor.dtype == torch.bfloat16
    array: Array = (tensor.view(torch.int16) if is_bf16 else tensor).numpy()
    return array.view(NUMPY_TYPES["bf16"]) if is_bf16 else array


def exported(model: Any, examples: Sequence[Any]) -> ExportedProgram:
    """A program as it is, or a module traced on example inputs."""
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


def import_in_process(
    program: ExportedProgram, output: Path, sizes: Sizes
) -> tuple[list[Input], list[Array]]:
    try:
        return import_program(program, output, sizes)
    except ProfilerError:
        raise
    except Exception as error:  # Neither torch nor the importer has one type for what it refuses.
        raise ProfilerError(f"it cannot be imported: {summary_of(error)}") from error


def import_pt2(path: Path, output: Path, sizes: Sizes) -> tuple[list[Input], list[Array]]:
    with path.open("rb") as file:
        return import_program(torch.export.load(file), output, sizes)


def import_program(
    program: ExportedProgram, output: Path, sizes: Sizes
) -> tuple[list[Input], list[Array]]:
    """The inputs, and the examples that the program was exported with if they still fit."""
    nodes = _tensor_inputs(program)
    declared = [Input(node.name, _shape(node, nodes), "") for node in nodes]
    fixed = sizes.fix(declared)
    examples = [leaf for leaf in tree_leaves(program.example_inputs) if torch.is_tensor(leaf)]
    if fixed != declared:
        program = _specialized(program, dict(zip(nodes, fixed, strict=True)))
    module = to_mlir(program)
    save(module, output)
    fit = [tuple(example.shape) for example in examples] == [each.shape for each in fixed]
    inputs = inputs_of(module.body.operations[0], [node.name for node in nodes])
    return inputs, [to_numpy(example) for example in examples] if fit else []


def to_mlir(program: ExportedProgram) -> Any:
    """A torch-dialect module whose `main` takes the program's tensors, with its state frozen."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = decomposed(program)
    graph, signature = program.graph, program.graph_signature
    # The importer looks for every buffer in the state, and those that aren't persistent are not.
    for name in signature.non_persistent_buffers:
        program.state_dict[name] = program.constants[name]
    results = graph.output_node()
    kinds = [spec.kind.name for spec in signature.output_specs]
    results.args = (
        tuple(
            value
            for value, kind in zip(results.args[0], kinds, strict=True)
            if kind == "USER_OUTPUT" and value is not None
        ),
    )
    for node in reversed(list(graph.nodes)):
        is_check = node.op == "call_function" and "assert" in str(node.target)
        is_plain_value = node.op == "placeholder" and not torch.is_tensor(node.meta.get("val"))
        if (is_check or is_plain_value) and not node.users:
            graph.erase_node(node)
    graph.eliminate_dead_code()
    importer = FxImporter()
    importer.import_frozen_program(program)
    return importer.module


def _user_inputs(program: ExportedProgram) -> list[Any]:
    nodes = [node for node in program.graph.nodes if node.op == "placeholder"]
    specs = program.graph_signature.input_specs
    return [node for node, spec in zip(nodes, specs, strict=True) if spec.kind.name == "USER_INPUT"]


def _tensor_inputs(program: ExportedProgram) -> list[Any]:
    return [node for node in _user_inputs(program) if torch.is_tensor(node.meta.get("val"))]


def _shape(node: Any, nodes: list[Any]) -> tuple[int | str, ...]:
    """Export forgets what its user called a dimension, so each is named for its first place."""
    places = {
        str(size): axis_name(other.name, axis)
        for other in reversed(nodes)
        for axis, size in reversed(list(enumerate(other.meta["val"].shape)))
    }
    return tuple(s if isinstance(s, int) else places[str(s)] for s in node.meta["val"].shape)


def _specialized(program: ExportedProgram, inputs: dict[Any, Input]) -> ExportedProgram:
    def example(node: Any) -> Any:
        value = node.meta.get("val")
        return torch.zeros(inputs[node].sizes, dtype=value.dtype) if node in inputs else value

    leaves = map(example, _user_inputs(program))
    arguments, keywords = tree_unflatten(leaves, program.call_spec.in_spec)
    try:
        return torch.export.export(program.module(check_guards=False), arguments, keywords)
    except (RuntimeError, AssertionError) as error:
        raise ProfilerError(f"it does not run at those sizes: {str(error)[:200]}") from None
