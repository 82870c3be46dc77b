"""The executable around explicit loops, and the dispatch that runs it."""

from collections.abc import Mapping, Sequence
from math import prod

from .attributes import cpu_info
from .builder import Function, Tensor
from .vectors import Buffer, Vectors


def buffer_of(name: str, tensor: Tensor) -> Buffer:
    return Buffer(name, prod(tensor.shape), tensor.element)


def dispatch_loops(
    function: Function,
    code: Vectors,
    inputs: Mapping[Buffer, Tensor],
    outputs: Mapping[Buffer, Sequence[int]],
    workgroups: int,
    tile: tuple[int, int, int],
) -> Tensor:
    """Returns the first output. The pipeline leaves loops alone, so `tile` only describes them."""
    symbol = f"{function.symbol}_dispatch_loops{len(function.executables) or ''}"
    buffers = [*inputs, *outputs]
    arguments = ", ".join(f"{buffer.name}_binding: !stream.binding" for buffer in buffers)
    subspans = "\n".join(
        f"      {buffer.name} = stream.binding.subspan {buffer.name}_binding[%origin] "
        f": !stream.binding -> {buffer.type}"
        for buffer in buffers
    )
    parallel, reduction = {"m": tile[0], "n": tile[1]}, {"k": tile[2]}
    info = cpu_info(
        function, "mnk", "Default", vector_common_parallel=parallel, vector_reduction=reduction
    )
    function.executables.append(f"""\
stream.executable private @{symbol} {{
  stream.executable.export public @{symbol} workgroups() -> (index, index, index) {{
    %count = arith.constant {workgroups} : index
    %one = arith.constant 1 : index
    stream.return %count, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @{symbol}({arguments})
    attributes {{{info}}} {{
      %origin = arith.constant 0 : index
{subspans}
{code.text(6)}
      return
    }}
  }}
}}""")
    results = [Tensor(function.fresh(b.name[1:]), tuple(s), b.element) for b, s in outputs.items()]
    function.line(
        f"{', '.join(result.name for result in results)} = flow.dispatch @{symbol}::@{symbol}"
        f"({', '.join(tensor.name for tensor in inputs.values())})\n"
        f"    : ({', '.join(tensor.type for tensor in inputs.values())}) "
        f"-> ({', '.join(result.type for result in results)})"
    )
    return results[0]
