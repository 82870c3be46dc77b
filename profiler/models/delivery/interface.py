"""What a finished module does with its inputs, results and globals, which `load` has to know."""

from collections.abc import Mapping, Sequence
from itertools import chain

from iree.compiler import ir

from ...core.sizes import Size
from ...runtime.description import DescribedInput, DescribedOutput, default_output_name
from ..graph.ir import Module, Op, Value, body_arguments, body_of, functions_of, ops_of_functions
from ..graph.sizes import SizeAnalysis
from ..model import MAIN, Model
from ..signature import Input, dynamic_sizes


def has_state(module: Module) -> bool:
    return any("is_mutable" in view.operation.attributes for view in module.body.operations)


def read_only_inputs(module: Module) -> dict[str, list[int]]:
    """List the arguments that each function cannot write to. IREE may compute in any other."""
    return {
        name: [p for p, each in enumerate(body_arguments(function)) if _is_only_read(each)]
        for name, function in functions_of(module).items()
        if not _ties(function) and "iree.abi" not in str(function.attributes.get("arg_attrs"))
    }


def _is_only_read(argument: Value) -> bool:
    """Any op but a dispatch may fold to its operand, so its results may be the argument too."""
    pending, seen = [argument], {argument}
    while pending:
        for use in pending.pop().uses:
            op = use.owner.operation
            if not _only_reads(op, use.operand_number):
                return False
            if op.name != "flow.dispatch":
                new = {each for each in op.results if isinstance(each.type, ir.ShapedType)} - seen
                pending += new
                seen |= new
    return True


def _only_reads(op: Op, operand: int) -> bool:
    if op.name in ("linalg.pack", "linalg.unpack"):
        return operand == 0
    if op.name.startswith(("linalg.", "iree_linalg_ext.")):  # The destinations come last.
        return bool(op.results) and operand < len(op.operands) - len(op.results)
    if op.name.startswith("tensor."):
        return operand == 0 or not ("insert" in op.name or "scatter" in op.name)
    if op.name == "flow.dispatch":
        return not _ties(op)
    return op.name in ("util.return", "func.return", "flow.tensor.reshape")


def _ties(op: Op) -> bool:
    return any(int(place) >= 0 for place in op.attributes.get("tied_operands", ()))


def described_inputs(inputs: Sequence[Input]) -> list[DescribedInput]:
    return [
        DescribedInput(
            name=each.name,
            shape=[
                s if isinstance(s, int) else name
                for s, name in zip(each.shape, each.dims, strict=True)
            ],
            element=each.element,
        )
        for each in inputs
    ]


def described_outputs(module: Module, model: Model) -> dict[str, list[DescribedOutput]]:
    functions = {name: op for name, op in functions_of(module).items() if name in model.entries}
    arguments = {
        argument: each.shape
        for name, function in functions.items()
        for argument, each in zip(body_arguments(function), model.entries[name], strict=True)
    }
    sizes = SizeAnalysis(ops_of_functions(module), arguments)
    named = dynamic_sizes(chain(*model.entries.values()))
    dimensions: Mapping[Size, str] = {size: name for name, size in named.items()}

    def shape(value: Value) -> list[int | str | None]:
        if (known := sizes.shape(value)) is not None:
            return [size if isinstance(size, int) else dimensions.get(size) for size in known]
        return [None if ir.ShapedType.is_dynamic_size(size) else size for size in value.type.shape]

    outputs = {}
    for name, function in functions.items():
        end, names = body_of(function)[-1], dict(enumerate(model.outputs if name == MAIN else ()))
        if end.name.endswith(".return") and all(hasattr(v.type, "shape") for v in end.operands):
            outputs[name] = [
                DescribedOutput(names.get(place) or default_output_name(place), shape(value))
                for place, value in enumerate(end.operands)
            ]
    return outputs | ({model.alias: outputs[MAIN]} if model.alias and MAIN in outputs else {})
