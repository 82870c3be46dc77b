"""Reading and changing the types of a function's inputs and results."""

import re
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from ...core.errors import ProfilerError
from ..graph.ir import functions_of
from ..signature import Input, axis_name

TORCH_TENSOR = re.compile(r"!torch\.vtensor<\[(?P<sizes>[-\d?,]*)\],(?P<element>\w+)>")
_TENSOR = re.compile(r"tensor<(?P<sizes>(?:[\d?]+x)*)(?P<element>\w+)>")


def inputs_of(function: Any, names: Sequence[str] = (), prefix: str = "") -> list[Input]:
    inputs = []
    for index, kind in enumerate(function.attributes["function_type"].value.inputs):
        name = names[index] if names else f"arg{index}"
        match = TORCH_TENSOR.fullmatch(str(kind)) or _TENSOR.fullmatch(str(kind))
        if not match:
            raise ProfilerError(
                f"its input {name} is a {kind}, and only ranked tensors of floats or integers "
                "can be fed."
            )
        sizes = re.findall(r"[-\d?]+", match["sizes"])
        shape = [
            int(s) if s.isdigit() else axis_name(prefix + name, axis)
            for axis, s in enumerate(sizes)
        ]
        inputs.append(Input.declared(name, shape, match["element"].removeprefix("s")))
    return inputs


def result_elements(module: Any) -> dict[str, list[str]]:
    """Return each public function's result types, with "" for one that is no tensor."""

    def element(kind: str) -> str:
        match = TORCH_TENSOR.fullmatch(kind) or _TENSOR.fullmatch(kind)
        return match["element"].removeprefix("s") if match else ""

    return {
        name: [element(str(kind)) for kind in op.attributes["function_type"].value.results]
        for name, op in functions_of(module).items()
        if is_public(op)
    }


def is_public(function: Any) -> bool:
    attributes = function.attributes
    return "sym_visibility" not in attributes or attributes["sym_visibility"].value == "public"


def set_signature(function: Any, results: Sequence[Any] | None = None) -> None:
    """Bring a function's type up to date with its arguments, and with any new result types."""
    inputs = [argument.type for argument in function.regions[0].blocks[0].arguments]
    results = function.attributes["function_type"].value.results if results is None else results
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, results))
