"""Making calls of the importer's attention over a cache, and writing out those that are left."""

from pathlib import Path

from iree.compiler import ir

from ...core.sizes import Shape, ranged
from ...emitters.builder import Function, Tensor
from ...emitters.epilogue import Operands
from ..graph.cached_attention import CACHED_ATTENTION, FORM, is_cached_attention, operation_of
from ..graph.files import parse_file, save_bytecode
from ..graph.ir import Module, Op, Value, element_of, inline, ops_of_functions, users_of
from ..importers.torch_dialect import kind_of, type_of
from ..model import Model
from .editor import tidy

_NEW, _CACHE = ("batch", "queries", ""), ("batch", "", "keys", "")
_AXES = (_NEW, _CACHE, _CACHE, _NEW, _NEW, ("batch",), ("", ""), ("", ""))
"""For each operand, the names of the axes that may be dynamic."""
# Plain linalg does not depend on the top of a range.
_ANY_SIZE = 64


def with_attention_calls(model: Model, path: Path) -> Path:
    """Return the model's file, or else `path`, where a copy is written that has the calls."""
    if "GroupQueryAttention" not in model.node_types.values():
        return model.path
    module, callees = parse_file(model.path), dict[str, str]()
    for op in ops_of_functions(module):
        if kind_of(op) == CACHED_ATTENTION:
            with module.context, op.location, ir.InsertionPoint(op):
                _replace_by_call(module, op, callees)
    save_bytecode(module, path)
    return path


def _replace_by_call(module: Module, op: Op, callees: dict[str, str]) -> None:
    """A size that one operand has static is made so in all."""
    typed = list(zip(op.operands, map(type_of, op.operands), _AXES, strict=False))
    named = (pair for _, (sizes, _), axes in typed for pair in zip(axes, sizes, strict=True))
    known, operands, torch_types = {n: size for n, size in named if n and size != "?"}, [], []
    for value, (sizes, element), axes in typed:
        own = list(map(known.get, axes, sizes))
        torch_types.append(f"!torch.vtensor<[{','.join(own)}],{element}>")
        value = _converted("torch.tensor_static_info_cast", value, torch_types[-1])
        builtin = f"tensor<{'x'.join(own)}x{element.removeprefix('s')}>"
        operands.append(_converted("torch_c.to_builtin_tensor", value, builtin))
    kinds = [each.type for each in operands]
    signature = "({}) -> ({})".format(*(", ".join(map(str, each)) for each in (kinds, kinds[:3])))
    if signature not in callees:
        callees[signature] = f"{CACHED_ATTENTION}{len(callees)}"
        declared = ir.Module.parse(f"util.func private @{callees[signature]}{signature}")
        module.body.append(declared.body.operations[0])
    attributes = {name: op.attributes[f"torch.onnx.{name}"] for name in FORM}
    attributes["callee"] = ir.FlatSymbolRefAttr.get(callees[signature])
    call = ir.Operation.create("util.call", kinds[:3], operands, attributes)
    for old, new, kind in zip(op.results, call.results, torch_types, strict=False):
        new = _converted("torch_c.from_builtin_tensor", new, kind)
        old.replace_all_uses_with(_converted("torch.tensor_static_info_cast", new, str(old.type)))
    op.erase()


def _converted(name: str, value: Value, kind: str) -> Value:
    if str(value.type) != kind:
        value = ir.Operation.create(name, [ir.Type.parse(kind)], [value]).result
    return value


def expand_attention_calls(module: Module) -> None:
    """Drop the calls that a recipe has replaced, and write the others in plain linalg."""
    calls = list(filter(is_cached_attention, ops_of_functions(module)))
    for op in reversed(calls):
        if any(map(users_of, op.results)):
            parsed = ir.Module.parse(_in_linalg(op), module.context)
            _, results = inline(parsed.body.operations[0], op.operands, op)
            for old, new in zip(op.results, results, strict=True):
                old.replace_all_uses_with(new)
        op.erase()
    if calls:
        tidy(module)


def _in_linalg(op: Op) -> str:
    def shape_of(value: Value, axes: tuple[str, ...]) -> Shape:
        sizes = zip(value.type.shape, axes, strict=True)
        return tuple(
            size if size >= 0 else ranged(f"%{name}", 1, _ANY_SIZE) for size, name in sizes
        )

    function, shapes = Function("expanded"), list(map(shape_of, op.operands, _AXES))
    tensors = [
        Tensor(function.fresh("given"), shape, element_of(value))
        for value, shape in zip(op.operands, shapes, strict=True)
    ]
    operation = operation_of(op, shapes)
    results = operation.in_linalg(function, Operands(tuple(tensors), operation.epilogue))
    return function.definition(function.symbol, tensors, results)
