"""The executable around explicit loops, and the dispatch that runs it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from ..core.sizes import Polynomial, Size, count_of, may_be_zero, variables_of
from .attributes import cpu_info
from .builder import Block, Function, Index, Tensor, names_of, signless, variable
from .loops import WORKGROUP_COUNT, Loops
from .vectors import Buffer


@dataclass(frozen=True)
class Part:
    """A buffer that has no binding of its own. It starts so many bytes into that of `whole`."""

    buffer: Buffer
    whole: str
    offset: Index


def buffer_of(name: str, tensor: Tensor) -> Buffer:
    """IREE stores a boolean in a byte."""
    element = "i8" if tensor.element == "i1" else signless(tensor.element)
    return Buffer(name, count_of(tensor.shape), element)


def dispatch_loops(
    function: Function,
    code: Loops,
    inputs: Mapping[Buffer, Tensor],
    outputs: Mapping[Buffer, Sequence[Size]],
    workgroups: int | Callable[[Loops], Index],
    tile: tuple[int, int, int],
    updated: Sequence[Buffer] = (),
    parts: Sequence[Part] = (),
    known: Iterable[Size] = (),
) -> list[Tensor]:
    """Dispatch loops on a CPU. The pipeline leaves them alone, so `tile` only describes them."""
    parallel, reduction = {"m": tile[0], "n": tile[1]}, {"k": tile[2]}
    info = cpu_info(
        function, "mnk", "Default", vector_common_parallel=parallel, vector_reduction=reduction
    )
    count = workgroups if callable(workgroups) else lambda _: workgroups
    return dispatch_code(
        function, code, inputs, outputs, count, info, updated=updated, parts=parts, known=known
    )


def by_threads(code: Block, threads: int, count: int, most: int) -> Index:
    """Count workgroups: `count` if the device has so many `threads`, or else one for each thread,
    up to `most`."""
    device = code.value("device", f"hal.devices.get {code.index(0)} : !hal.device")
    key = 'key("hal.dispatch" :: "concurrency")'
    query = f"hal.device.query<{device} : !hal.device> {key} : i1, i64 = 1"
    workers = code.fresh("workers")
    code.line(f"{code.fresh('is_known')}, {workers} = {query}")
    found = code.value("threads", f"arith.index_cast {workers} : i64 to index")
    is_expected = code.value("expected", f"arith.cmpi eq, {found}, {code.index(threads)} : index")
    other = code.value("threads", f"arith.minui {found}, {code.index(most)} : index")
    choice = f"arith.select {is_expected}, {code.index(count)}, {other} : index"
    return variable(code.value("count", choice))


def dispatch_code(
    function: Function,
    code: Loops,
    inputs: Mapping[Buffer, Tensor],
    outputs: Mapping[Buffer, Sequence[Size]],
    workgroups: Callable[[Loops], Index],
    attributes: str,
    *,
    aligns_results: bool = False,
    updated: Sequence[Buffer] = (),
    parts: Sequence[Part] = (),
    known: Iterable[Size] = (),
) -> list[Tensor]:
    """`code` and `workgroups` may use the variables in the tensors' shapes and in `known`.

    IREE may write a result straight into a larger tensor, at any offset. `aligns_results` ties each
    to an allocation of its own instead. Inputs that are `updated` in place are the last results.
    """
    symbol = f"{function.symbol}_dispatch_loops{len(function.executables) or ''}"
    results = [Tensor(function.fresh(b.name[1:]), tuple(s), b.element) for b, s in outputs.items()]
    tensors = [*inputs.values(), *results]
    sizes = [each.name for each in variables_of(chain(known, *(t.shape for t in tensors)))]
    indices = [f"{name}: index" for name in sizes]
    bindings = {b: f"{b.name}_binding: !stream.binding" for b in (*inputs, *outputs)}
    arguments = [*map(bindings.__getitem__, inputs), *indices, *map(bindings.__getitem__, outputs)]
    head, counting = code.prelude(), Loops()
    if code.counts_workgroups:
        head.line(f"{WORKGROUP_COUNT} = stream.dispatch.workgroup.count[0] : index")
    for buffer in bindings:
        sized = head.sized(buffer.type, [buffer.size])
        head.line(
            f"{buffer.name} = stream.binding.subspan {buffer.name}_binding[%origin] "
            f": !stream.binding -> {sized}"
        )
    for part in parts:
        start = f"{part.whole}_binding[{head.index(part.offset)}]"
        sized = head.sized(part.buffer.type, [part.buffer.size])
        head.line(
            f"{part.buffer.name} = stream.binding.subspan {start} : !stream.binding -> {sized}"
        )
    count = workgroups(counting)
    for each in filter(may_be_zero, variables_of(size for t in tensors for size in t.shape)):
        count = count * counting.minimum(Polynomial.of(each), 1)
    is_fixed = isinstance(count, int)
    if is_fixed:
        counting.line(f"%count = arith.constant {count} : index")
    counting.line("%one = arith.constant 1 : index")
    counting.line(
        f"stream.return {'%count' if is_fixed else counting.index(count)}, %one, %one "
        ": index, index, index"
    )
    workload = "" if is_fixed else ", ".join(indices)
    function.executables.append(f"""\
stream.executable private @{symbol} {{
  stream.executable.export public @{symbol} workgroups({workload}) -> (index, index, index) {{
{counting.text(4)}
  }}
  builtin.module {{
    func.func @{symbol}({", ".join(arguments)})
    attributes {{{attributes}}} {{
      %origin = arith.constant 0 : index
{head.text(6)}
{code.text(6)}
      return
    }}
  }}
}}""")
    given = [*(tensor.name for tensor in inputs.values()), *sizes]
    taken, returned = (
        [function.sized(each.type, each.shape) for each in part]
        for part in (inputs.values(), results)
    )
    taken += ["index"] * len(sizes)
    if aligns_results:
        own = [function.value("own", f"flow.tensor.alloca : {each}") for each in returned]
        given, taken = [*given, *own], [*taken, *returned]
        returned = [
            name + each.removeprefix(result.type)
            for name, each, result in zip(own, returned, results, strict=True)
        ]
    for old in map(inputs.__getitem__, updated):
        results.append(replace(old, name=function.fresh("updated")))
        returned.append(function.sized(old.name, old.shape))
    function.line(
        f"{names_of(results)} = flow.dispatch @{symbol}::@{symbol}"
        f"{'' if not workload else '[' + ', '.join(sizes) + ']'}({', '.join(given)})\n"
        f"    : ({', '.join(taken)}) -> ({', '.join(returned)})"
    )
    return results
