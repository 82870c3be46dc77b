"""Forms of linalg and tensor ops that recipes are put together from."""

from collections.abc import Mapping, Sequence
from math import prod

from ..core.arithmetic import ceil_div
from ..core.elements import is_float
from .builder import Function, Tensor

Attributes = Sequence[str]


def int_list(values: Sequence[int]) -> str:
    return f"[{', '.join(map(str, values))}]"


def indexing_maps(loops: Sequence[str], operands: Sequence[Sequence[str]]) -> str:
    maps = (f"affine_map<({', '.join(loops)}) -> ({', '.join(dims)})>" for dims in operands)
    return f"indexing_maps = [{', '.join(maps)}]"


def _ins_outs(lhs: Tensor, rhs: Tensor, out: Tensor) -> str:
    return f"ins({lhs.name}, {rhs.name} : {lhs.type}, {rhs.type}) outs({out.name} : {out.type})"


def _braced(attributes: Attributes) -> str:
    return "\n    {" + ",\n     ".join(attributes) + "}" if attributes else ""


def named(
    function: Function, op: str, lhs: Tensor, rhs: Tensor, out: Tensor, attrs: Attributes
) -> Tensor:
    text = f"{op}{_braced(attrs)}\n    {_ins_outs(lhs, rhs, out)} ->"
    return function.tensor("product", text, out.shape, out.element)


def contraction(
    function: Function,
    loops: str,
    dims: tuple[str, str, str],
    operands: tuple[Tensor, Tensor, Tensor],
    attrs: Attributes,
) -> Tensor:
    """A product over `loops`; those that the result lacks are summed."""
    lhs, _, out = operands
    narrow, wide = lhs.element, out.element
    kinds = ", ".join('"parallel"' if loop in dims[2] else '"reduction"' for loop in loops)
    extend, suffix = ("extf", "f") if is_float(wide) else ("extsi", "i")
    factors, body = "%x, %y", ""
    if narrow != wide:
        factors = "%wide_x, %wide_y"
        body = "".join(f"  %wide_{v} = arith.{extend} %{v} : {narrow} to {wide}\n" for v in "xy")
    text = (
        f"linalg.generic {{\n    {indexing_maps(loops, dims)},\n    iterator_types = [{kinds}]}}\n"
        f"    {_ins_outs(*operands)} attrs ={_braced(attrs)} {{\n"
        f"^bb0(%x: {narrow}, %y: {narrow}, %acc: {wide}):\n{body}"
        f"  %term = arith.mul{suffix} {factors} : {wide}\n"
        f"  %sum = arith.add{suffix} %acc, %term : {wide}\n"
        f"  linalg.yield %sum : {wide}\n}} ->"
    )
    return function.tensor("product", text, out.shape, wide)


def pack(
    function: Function, source: Tensor, dims: str, outer: str, tiles: Mapping[str, int]
) -> Tensor:
    """Cut `source` into `tiles`, padded with zeros, with the outer dimensions in order `outer`."""
    sizes = dict(zip(dims, source.shape, strict=True))
    shape = [ceil_div(sizes[dim], tiles.get(dim, 1)) for dim in outer] + list(tiles.values())
    into = function.empty(shape, source.element)
    padding = ""
    if any(sizes[dim] % tile for dim, tile in tiles.items()):
        padding = f" padding_value({function.zero(source.element)} : {source.element})"
    text = (
        f"linalg.pack {source.name}{padding} "
        f"outer_dims_perm = {int_list([dims.index(dim) for dim in outer])} "
        f"inner_dims_pos = {int_list([dims.index(dim) for dim in tiles])} "
        f"inner_tiles = {int_list(list(tiles.values()))}\n"
        f"    into {into.name} : {source.type} ->"
    )
    return function.tensor("packed", text, shape, source.element)


def unpack(function: Function, source: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo a packing of the last two dimensions of `shape`."""
    into = function.empty(shape, source.element)
    last_two = int_list([len(shape) - 2, len(shape) - 1])
    text = (
        f"linalg.unpack {source.name} inner_dims_pos = {last_two} "
        f"inner_tiles = {int_list(source.shape[-2:])} into {into.name} : {source.type} ->"
    )
    return function.tensor("result", text, shape, source.element)


def merge_last_dims(function: Function, source: Tensor) -> Tensor:
    *outer, panels, lanes = source.shape
    groups = [[dim] for dim in range(len(outer))] + [[len(outer), len(outer) + 1]]
    text = f"tensor.collapse_shape {source.name} {groups} : {source.type} into"
    return function.tensor("merged", text, (*outer, panels * lanes), source.element)


def pad(function: Function, source: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Add zeros at the end of each dimension, in a dispatch of its own."""
    if source.shape == shape:
        return source
    high = [new - old for new, old in zip(shape, source.shape, strict=True)]
    return keep_apart(function, surround(function, source, [0] * len(shape), high))


def surround(function: Function, source: Tensor, low: Sequence[int], high: Sequence[int]) -> Tensor:
    """Add zeros before and after each dimension."""
    if not any([*low, *high]):
        return source
    shape = [sum(parts) for parts in zip(low, source.shape, high, strict=True)]
    indices = ", ".join(f"%i{dim}: index" for dim in range(len(shape)))
    text = (
        f"tensor.pad {source.name} low{list(low)} high{list(high)} {{\n^bb0({indices}):\n"
        f"  tensor.yield {function.zero(source.element)} : {source.element}\n}} : {source.type} to"
    )
    return function.tensor("padded", text, shape, source.element)


def keep_apart(function: Function, source: Tensor) -> Tensor:
    """Stop IREE from fusing the producer of `source` with its consumer."""
    text = f"util.optimization_barrier {source.name} :"
    return function.tensor("apart", text, source.shape, source.element)


def crop(function: Function, source: Tensor, shape: tuple[int, ...]) -> Tensor:
    if source.shape == shape:
        return source
    window = " ".join(map(int_list, ([0] * len(shape), shape, [1] * len(shape))))
    text = f"tensor.extract_slice {source.name}{window} : {source.type} to"
    return function.tensor("result", text, shape, source.element)


def swap_last_dims(function: Function, source: Tensor) -> Tensor:
    rank = len(source.shape)
    return transpose(function, source, [*range(rank - 2), rank - 1, rank - 2])


def transpose(function: Function, source: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return source
    into = function.empty([source.shape[dim] for dim in order], source.element)
    text = (
        f"linalg.transpose ins({source.name} : {source.type}) outs({into.name} : {into.type}) "
        f"permutation = {int_list(order)}"
    )
    return function.define("transposed", text, into.shape, into.element)


def reshape(function: Function, source: Tensor, shape: Sequence[int]) -> Tensor:
    """The same elements in the same order. Canonicalizing joins the two steps where it can."""
    if source.shape == tuple(shape):
        return source

    def everything(sizes: Sequence[int]) -> str:
        return str([list(range(len(sizes)))] if sizes else [])

    flat = [prod(shape)] if shape and source.shape else []
    if len(source.shape) > len(flat):
        groups = everything(source.shape) if flat else "[]"
        text = f"tensor.collapse_shape {source.name} {groups} : {source.type} into"
        source = function.tensor("flat", text, flat, source.element)
    if len(shape) > len(flat):
        groups = everything(shape) if flat else "[]"
        text = f"tensor.expand_shape {source.name} {groups} output_shape {list(shape)}"
        source = function.tensor("shaped", f"{text} : {source.type} into", shape, source.element)
    return source


def gather(
    function: Function, source: Tensor, shape: Sequence[int], loops: str, reads: str
) -> Tensor:
    """A tensor over `loops` whose elements are those of `source` at `reads`."""
    into, element = function.empty(shape, source.element), source.element
    kinds = ", ".join(['"parallel"'] * len(shape))
    text = (
        f"linalg.generic {{\n    {indexing_maps(loops.split(', '), [[reads], [loops]])},\n"
        f"    iterator_types = [{kinds}]}}\n"
        f"    ins({source.name} : {source.type}) outs({into.name} : {into.type}) {{\n"
        f"^bb0(%read: {element}, %unused: {element}):\n  linalg.yield %read : {element}\n}} ->"
    )
    return function.tensor("gathered", text, shape, element)


def sum_slices(function: Function, partial: Tensor) -> Tensor:
    """Add up split-k's partial results, which lie along the first dimension."""
    out = function.zeros(partial.shape[1:], partial.element)
    add = "arith.addf" if is_float(partial.element) else "arith.addi"
    name = function.value(
        "result",
        f"linalg.reduce {{ {add} }} ins({partial.name} : {partial.type}) "
        f"outs({out.name} : {out.type}) dimensions = [0]",
    )
    return Tensor(name, out.shape, out.element)
