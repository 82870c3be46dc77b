"""Turning what a program updates in place, such as a static cache, into inputs and outputs."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.utils._pytree import tree_leaves, tree_structure

from ....runtime.description import default_output_name

_OVERWRITING = (torch.ops.aten.copy_.default, torch.ops.aten.zero_.default)


def output_names(program: ExportedProgram) -> list[str]:
    """Name the results for their keys, if they come in a dict or a named tuple."""
    spec, values = program.call_spec.out_spec, program.graph_signature.user_outputs
    keys, names = getattr(spec.context, "_fields", spec.context), [""] * len(values)
    if isinstance(keys, list | tuple) and len(keys) == spec.num_children:
        names = [
            str(key) if child.is_leaf() else f"{key}.{place}"
            for key, child in zip(keys, spec.children(), strict=True)
            for place in range(child.num_leaves)
        ]
    return [name for name, value in zip(names, values, strict=True) if value is not None]


def lifted_state(program: ExportedProgram) -> dict[str, str]:
    """Return the output that `with_state_lifted` gave to each input that was updated."""
    return dict(program.graph_module.meta.get("lifted_state", {}))


def examples_of(program: ExportedProgram) -> list[Any]:
    leaves = program.graph_module.meta.get("lifted_examples", tree_leaves(program.example_inputs))
    return [leaf for leaf in leaves if torch.is_tensor(leaf)]


def with_state_lifted(program: ExportedProgram) -> ExportedProgram:
    """Updated buffers become the last inputs, and each updated `x` is returned as `new_x`.

    A session starts from zeros, so a program with any other start is left as it is.
    """
    signature, held = program.graph_signature, {**program.state_dict, **program.constants}
    if not any(map(_is_read, _updated(program.graph, signature))):
        return program
    graph = copy.deepcopy(program.graph)
    specs = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    updated = _updated(graph, signature)
    state = [node for node in specs if node in updated and _is_read(node)]
    buffers = {node: held[specs[node].target] for node in state if specs[node].target}
    if any(each.any() for each in buffers.values()):
        return program
    start = list(specs)[-1].next
    for node, tensor in buffers.items():
        start.prepend(node)
        _name_for_buffer(node, tensor, specs[node].target, held)
        specs[node] = InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None)
    finals = {node: final or _private_copy(node, start) for node, final in updated.items()}
    pairs = zip(signature.output_specs, graph.output_node().args[0], strict=True)
    values = [value for spec, value in pairs if spec.kind == OutputKind.USER_OUTPUT]
    given = zip(output_names(program), (each for each in values if each is not None), strict=True)
    results = {
        name or default_output_name(place): value for place, (name, value) in enumerate(given)
    }
    results |= {f"new_{node.name}": finals[node] for node in state}
    graph.output_node().args = (tuple(results.values()),)
    inputs = [specs[node] for node in graph.find_nodes(op="placeholder")]
    lifted = _program_like(program, graph, inputs, results)
    # Torch would write guards for examples, in the names of the first program's arguments.
    examples = examples_of(program) + list(map(_example, buffers.values()))
    lifted.graph_module.meta = {"lifted_state": {n.name: f"new_{n.name}" for n in state}}
    lifted.graph_module.meta["lifted_examples"] = examples
    return lifted


def _updated(graph: Any, signature: ExportGraphSignature) -> dict[Any, Any]:
    """Find the inputs and buffers that are written. A functional graph has their last values."""
    specs = zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    nodes = {spec.target or node.name: node for node, spec in specs}
    results = zip(signature.output_specs, graph.output_node().args[0], strict=True)
    found = {nodes[spec.target]: value for spec, value in results if "MUTATION" in spec.kind.name}
    for node in graph.nodes:
        if getattr(_schema(node), "is_mutable", False):
            while any(each.alias_info for each in getattr(_schema(node), "returns", ())):
                node = node.all_input_nodes[0]
            if node.op == "placeholder":
                found.setdefault(node, None)
    return found


def _schema(node: Any) -> Any:
    return getattr(node.target, "_schema", None)


def _is_read(node: Any) -> bool:
    """Tell whether a call depends on what a tensor held before it."""
    if not node.users or "num_batches_tracked" in node.name:
        return False
    first = min(node.users)
    return not (first.target in _OVERWRITING and first.args[0] is node)


def _name_for_buffer(node: Any, tensor: Any, target: str, held: Mapping[str, Any]) -> None:
    """Export may also have lifted a registered buffer as a constant, with a name of its own."""
    names = [
        name
        for name, each in held.items()
        if "lifted_tensor" not in name and each.data_ptr() == tensor.data_ptr()
    ]
    node._rename((names or [target])[0].replace(".", "_"))
    node.target = node.name


def _private_copy(node: Any, before: Any) -> Any:
    with node.graph.inserting_before(before):
        clone = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    clone.meta["val"] = node.meta["val"]
    node.replace_all_uses_with(clone, lambda user: user is not clone)
    return clone


def _program_like(
    program: ExportedProgram,
    graph: Any,
    inputs: list[InputSpec],
    results: Mapping[str, Any],
) -> ExportedProgram:
    """Make a program that takes its inputs by position, and returns a dict."""
    outputs = [
        OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(v.name), None) for v in results.values()
    ]
    count = sum(spec.kind == InputKind.USER_INPUT for spec in inputs)
    forms = tree_structure(((0,) * count, {})), tree_structure(dict.fromkeys(results, 0))
    return ExportedProgram(
        program.graph_module,
        graph,
        ExportGraphSignature(inputs, outputs),
        dict(program.state_dict),
        program.range_constraints,
        [ModuleCallEntry("", ModuleCallSignature([], [], *forms))],
        None,
        dict(program.constants),
        verifiers=program.verifiers,
    )


def _example(buffer: Any) -> Any:
    """A cache of zeros would hide a fault in reading it."""
    noise = torch.randn(buffer.shape, generator=torch.Generator().manual_seed(0))
    return noise.to(buffer.dtype) if buffer.is_floating_point() else buffer.clone()
