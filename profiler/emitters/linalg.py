"""Forms of linalg and tensor ops that recipes are put together from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ..core.arithmetic import ceil_div
from ..core.elements import is_float
from ..core.sizes import Polynomial, Shape, Size, Variable, count_of, highest, largest, variables_of
from .builder import Function, Tensor, names_of, signless, tensor_type, types_of
from .layouts import Layout

Attributes = Sequence[str]


def int_list(values: Sequence[Size]) -> str:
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
    dims: Sequence[Sequence[str]],
    operands: tuple[Tensor, Tensor, Tensor],
    attrs: Attributes,
) -> Tensor:
    """Emit a product over `loops`. Those that the result lacks are summed."""
    *inputs, out = operands
    (left, right), wide = (each.element for each in inputs), out.element
    kinds = ", ".join('"parallel"' if loop in dims[2] else '"reduction"' for loop in loops)
    extend, suffix = ("extf", "f") if is_float(wide) else ("extsi", "i")
    narrow = {name: element for name, element in (("x", left), ("y", right)) if element != wide}
    factors = ", ".join(f"%wide_{name}" if name in narrow else f"%{name}" for name in "xy")
    body = "".join(
        f"  %wide_{v} = arith.{extend} %{v} : {e} to {wide}\n" for v, e in narrow.items()
    )
    text = (
        f"linalg.generic {{\n    {indexing_maps(loops, dims)},\n    iterator_types = [{kinds}]}}\n"
        f"    {_ins_outs(*operands)} {'attrs =' if attrs else ''}{_braced(attrs)} {{\n"
        f"^bb0(%x: {left}, %y: {right}, %acc: {wide}):\n{body}"
        f"  %term = arith.mul{suffix} {factors} : {wide}\n"
        f"  %sum = arith.add{suffix} %acc, %term : {wide}\n"
        f"  linalg.yield %sum : {wide}\n}} ->"
    )
    return function.tensor("product", text, out.shape, wide)


def pack(
    function: Function, source: Tensor, dims: str, outer: str, tiles: Mapping[str, int]
) -> Tensor:
    """Cut `source` into `tiles`, padded with zeros, with the outer dimensions in order `outer`."""
    sizes = dict(zip(dims, largest(source.shape), strict=True))
    shape = [ceil_div(sizes[dim], tiles.get(dim, 1)) for dim in outer] + list(tiles.values())
    into = function.empty(shape, source.element)
    padding = ""
    if any(sizes[dim] % tile for dim, tile in tiles.items()):
        padding = f" padding_value({function.zero(source.element)} : {signless(source.element)})"
    text = (
        f"linalg.pack {source.name}{padding} "
        f"outer_dims_perm = {int_list([dims.index(dim) for dim in outer])} "
        f"inner_dims_pos = {int_list([dims.index(dim) for dim in tiles])} "
        f"inner_tiles = {int_list(list(tiles.values()))}\n"
        f"    into {into.name} : {source.type} ->"
    )
    return function.tensor("packed", text, shape, source.element)


def unpack(function: Function, source: Tensor, shape: Shape) -> Tensor:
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


def resized(function: Function, source: Tensor, shape: Shape) -> Tensor:
    """Cut or pad with zeros at the end of each dimension, in a dispatch of its own.

    A build that is timed repeats its dispatches, but not the fill and the copy of a `tensor.pad`.
    """
    if source.shape == shape:
        return source
    into, element, result = (
        function.empty(shape, source.element),
        signless(source.element),
        function.fresh("resized"),
    )
    header = (
        f"{result} = linalg.map outs({into.name} : {into.type}) "
        f"({function.fresh('unused')}: {element}) {{"
    )
    with function.nested(header):
        places, inside = [], function.constant("always", "true")
        for dim, size in enumerate(source.shape):
            at, last = function.value("at", f"linalg.index {dim} : index"), function.index(size - 1)
            places.append(function.value("at", f"arith.minui {at}, {last} : index"))
            holds = function.value("holds", f"arith.cmpi ule, {at}, {last} : index")
            inside = function.value("holds", f"arith.andi {inside}, {holds} : i1")
        read = function.value(
            "read", f"tensor.extract {source.name}[{', '.join(places)}] : {source.type}"
        )
        chosen = function.value(
            "read", f"arith.select {inside}, {read}, {function.zero(element)} : {element}"
        )
        function.line(f"linalg.yield {chosen} : {element}")
    return keep_apart(function, replace(into, name=result))


def surround(
    function: Function, source: Tensor, low: Sequence[int], high: Sequence[int], fill: str = ""
) -> Tensor:
    """Add zeros, or the value `fill`, before and after each dimension."""
    if not any([*low, *high]):
        return source
    shape = [sum(parts) for parts in zip(low, source.shape, high, strict=True)]
    indices = ", ".join(f"%i{dim}: index" for dim in range(len(shape)))
    text = (
        f"tensor.pad {source.name} low{list(low)} high{list(high)} {{\n^bb0({indices}):\n"
        f"  tensor.yield {fill or function.zero(source.element)} : {signless(source.element)}\n"
        f"}} : {source.type} to"
    )
    return function.tensor("padded", text, shape, source.element)


def keep_apart(function: Function, source: Tensor) -> Tensor:
    """Stop IREE from fusing the producer of `source` with its consumer."""
    text = f"util.optimization_barrier {source.name} :"
    return function.tensor("apart", text, source.shape, source.element)


def window_text(function: Function, *lists: Sequence[Size]) -> str:
    texts = ([str(s) if isinstance(s, int) else function.index(s) for s in each] for each in lists)
    return " ".join(f"[{', '.join(each)}]" for each in texts)


def insert(
    function: Function, source: Tensor, whole: Tensor, start: Sequence[Size], steps: Sequence[int]
) -> Tensor:
    window = window_text(function, start, source.shape, steps)
    text = f"tensor.insert_slice {source.name} into {whole.name}{window} : {source.type} into"
    return function.tensor("inserted", text, whole.shape, whole.element)


def concatenate(function: Function, parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    text = f"tensor.concat dim({axis}) {names_of(parts)} : ({types_of(parts)}) ->"
    return function.tensor("joined", text, shape, parts[0].element)


def crop(function: Function, source: Tensor, shape: Shape, start: Sequence[Size] = ()) -> Tensor:
    if source.shape == shape:
        return source
    window = window_text(function, start or [0] * len(shape), shape, [1] * len(shape))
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


def reshape(function: Function, source: Tensor, shape: Sequence[Size]) -> Tensor:
    """Reshape through a flat tensor. Canonicalizing joins the two steps where it can."""
    if source.shape == tuple(shape):
        return source
    if variables_of([*source.shape, *shape]):
        types = (function.sized(tensor_type(s, source.element), s) for s in (source.shape, shape))
        text = f"flow.tensor.reshape {source.name} : {' -> '.join(types)}"
        return function.define("shaped", text, shape, source.element)

    def everything(sizes: Sequence[Size]) -> str:
        return str([list(range(len(sizes)))] if sizes else [])

    flat = [count_of(shape)] if shape and source.shape else []
    if len(source.shape) > len(flat):
        groups = everything(source.shape) if flat else "[]"
        text = f"tensor.collapse_shape {source.name} {groups} : {source.type} into"
        source = function.tensor("flat", text, flat, source.element)
    if len(shape) > len(flat):
        groups = everything(shape) if flat else "[]"
        text = f"tensor.expand_shape {source.name} {groups} output_shape {list(shape)}"
        source = function.tensor("shaped", f"{text} : {source.type} into", shape, source.element)
    return source


def laid_out(function: Function, source: Tensor, layout: Layout, shape: Shape) -> Tensor:
    """Copy out the dense tensor that `layout` sees in `source`."""
    sizes, order = [size for size, _ in layout.flat], layout.storage_order(count_of(source.shape))
    if order is None:
        source = _part(function, reshape(function, source, [count_of(source.shape)]), layout)
    elif not layout.is_dense:
        source = reshape(function, source, [sizes[place] for place in order])
        loops = [f"d{place}" for place in range(len(sizes))]
        reads = ", ".join(loops[place] for place in order)
        source = gather(function, source, sizes, ", ".join(loops), reads)
    return reshape(function, source, shape)


def _part(function: Function, flat: Tensor, layout: Layout) -> Tensor:
    """Copy the elements that a layout slices out of a vector. Its strides may be dynamic."""
    sizes, element = [size for size, _ in layout.flat], signless(flat.element)
    into, loops = function.empty(sizes, flat.element), [f"d{n}" for n in range(len(sizes))]
    result, kinds = function.fresh("part"), ", ".join(['"parallel"'] * len(sizes))
    header = (
        f"{result} = linalg.generic {{{indexing_maps(loops, [loops])}, iterator_types = [{kinds}]}}"
        f" outs({into.name} : {into.type}) {{\n^bb0({function.fresh('unused')}: {element}):"
    )
    with function.nested(header, f"}} -> {into.type}"):
        place = layout.offset
        for loop, (_, stride) in enumerate(layout.flat):
            place += (
                Polynomial.of(Variable(function.value("i", f"linalg.index {loop} : index")))
                * stride
            )
        read = f"tensor.extract {flat.name}[{function.index(place)}] : {flat.type}"
        function.line(f"linalg.yield {function.value('read', read)} : {element}")
    function.defined.append(Tensor(result, tuple(sizes), flat.element))
    return function.defined[-1]


def gather(
    function: Function, source: Tensor, shape: Sequence[Size], loops: str, reads: str
) -> Tensor:
    """Emit a tensor over `loops` whose elements are those of `source` at `reads`."""
    into, element = function.empty(shape, source.element), signless(source.element)
    kinds = ", ".join(['"parallel"'] * len(shape))
    text = (
        f"linalg.generic {{\n    {indexing_maps(loops.split(', '), [[reads], [loops]])},\n"
        f"    iterator_types = [{kinds}]}}\n"
        f"    ins({source.name} : {source.type}) outs({into.name} : {into.type}) {{\n"
        f"^bb0(%read: {element}, %unused: {element}):\n  linalg.yield %read : {element}\n}} ->"
    )
    return function.tensor("gathered", text, shape, source.element)


def reduce(function: Function, source: Tensor, axis: int, op: str, start: str = "") -> Tensor:
    """Reduce an axis by an op such as arith.addf, from zero or from the value `start`."""
    out = function.filled((*source.shape[:axis], *source.shape[axis + 1 :]), source.element, start)
    text = (
        f"linalg.reduce {{ {op} }} ins({source.name} : {source.type}) "
        f"outs({out.name} : {out.type}) dimensions = [{axis}]"
    )
    return function.define("result", text, out.shape, out.element)


def sum_slices(function: Function, partial: Tensor) -> Tensor:
    """Add up split-k's partial results, which lie along the first dimension."""
    return reduce(function, partial, 0, "arith.addf" if is_float(partial.element) else "arith.addi")


def softmax(function: Function, source: Tensor) -> Tensor:
    """Emit a softmax along the last dimension."""
    out = function.empty(source.shape, source.element)
    text = (
        f"linalg.softmax dimension({len(source.shape) - 1}) ins({source.name} : {source.type}) "
        f"outs({out.name} : {out.type}) ->"
    )
    return function.tensor("result", text, source.shape, source.element)


def reverse(function: Function, source: Tensor, axis: int) -> Tensor:
    """Reverse an axis slice by slice, which suits only a short one."""
    shape, before = (*source.shape[:axis], 1, *source.shape[axis + 1 :]), [0] * axis
    starts = (
        [*before, at] + [0] * (len(shape) - axis - 1) for at in range(highest(source.shape[axis]))
    )
    parts = [crop(function, source, shape, start) for start in starts]
    return concatenate(function, parts[::-1], axis) if parts[1:] else source


def iota(function: Function, length: Size, element: str) -> Tensor:
    """Emit the floats that count from 0."""
    into = function.empty([length], element)
    text = (
        f'linalg.generic {{{indexing_maps("n", ["n"])}, iterator_types = ["parallel"]}}\n'
        f"    outs({into.name} : {into.type}) {{\n^bb0(%unused: {element}):\n"
        "  %place = linalg.index 0 : index\n  %whole = arith.index_cast %place : index to i32\n"
        f"  %real = arith.sitofp %whole : i32 to {element}\n  linalg.yield %real : {element}\n}} ->"
    )
    return function.tensor("numbers", text, [length], element)


def carrying_loop(
    function: Function,
    trips: Size,
    firsts: Sequence[Tensor],
    trip: Callable[[Size, Sequence[Tensor]], Sequence[str]],
) -> list[Tensor]:
    """Emit a loop that threads tensors through `trip`. IREE forgets where in an allocation their
    first values lie, unless those are kept apart."""

    def apart(first: Tensor) -> Tensor:
        hidden = keep_apart(function, first)
        if not variables_of(first.shape):
            return hidden
        text = f"flow.tensor.tie_shape {hidden.name} : {function.sized(first.type, first.shape)}"
        return function.define("apart", text, first.shape, first.element)

    firsts = list(map(apart, firsts))
    carried, lasts = (
        [replace(each, name=function.fresh("state")) for each in firsts] for _ in range(2)
    )
    pairs = ", ".join(f"{a.name} = {b.name}" for a, b in zip(carried, firsts, strict=True))
    counter, types = function.fresh("step"), types_of(firsts)
    bounds = f"{function.index(0)} to {function.index(trips)} step {function.index(1)}"
    header = f"{names_of(lasts)} = scf.for {counter} = {bounds} iter_args({pairs}) -> ({types})"
    with function.nested(header + " {"):
        number = Polynomial.of(Variable(counter))
        function.line(f"scf.yield {', '.join(trip(number, carried))} : {types}")
    return lasts


def select(function: Function, like: Tensor, mask: str, chosen: str, otherwise: str) -> str:
    """IREE fails on the dynamic sizes of an `arith.select` of tensors."""
    into, loops = (
        function.empty(like.shape, like.element),
        [f"d{n}" for n, _ in enumerate(like.shape)],
    )
    kinds, element = ", ".join(['"parallel"'] * len(loops)), like.element
    text = (
        f"linalg.generic {{{indexing_maps(loops, [loops] * 4)}, iterator_types = [{kinds}]}}\n"
        f"    ins({mask}, {chosen}, {otherwise} : {tensor_type(like.shape, 'i1')}, {like.type}, "
        f"{like.type}) outs({into.name} : {into.type}) {{\n"
        f"^bb0(%if: i1, %then: {element}, %else: {element}, %unused: {element}):\n"
        f"  %either = arith.select %if, %then, %else : {element}\n"
        f"  linalg.yield %either : {element}\n}} ->"
    )
    return function.tensor("selected", text, like.shape, element).name
