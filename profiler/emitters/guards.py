"""MLIR functions that make a module refuse a call, whose bodies are put into a model."""

from collections.abc import Sequence

KEEP_GUARDS = "--iree-opt-strip-assertions=false"
"""Without this flag, IREE drops the guards at O1 and above."""
FLAG = "tensor<i32>"
"""A flag is 1 if some index was outside its table, and 0 otherwise."""


def refusal(condition: str, message: str) -> str:
    """Fail the call unless an i1 holds."""
    escaped = "".join(f"\\{byte:02X}" for byte in message.encode())
    return f'cf.assert {condition}, "{escaped}"'


def at_most(message: str) -> str:
    """Refuse a call in which the first of two sizes is the greater."""
    return f"""func.func @guard(%needed: i64, %size: i64) {{
      %fits = arith.cmpi sle, %needed, %size : i64
      {refusal("%fits", message)}
      return
    }}"""


def safe_indices(shape: Sequence[str], element: str, count: int, allows_negative: bool) -> str:
    """Take indices and `count` sizes, and return indices that are safe to use and a flag.

    An index that is outside becomes 0, and a negative one is counted from the end. With several
    sizes, the last axis of the indices has a coordinate for each.
    """
    rank, kind = len(shape), f"tensor<{'x'.join([*shape, element])}>"
    loops = ", ".join(f"d{axis}" for axis in range(rank))
    same, scalar = f"affine_map<({loops}) -> ({loops})>", f"affine_map<({loops}) -> ()>"
    dynamic = [axis for axis, size in enumerate(shape) if size == "?"]
    sizes = "".join(
        f"%axis{axis} = arith.constant {axis} : index\n"
        f"%length{axis} = tensor.dim %indices, %axis{axis} : {kind}\n"
        for axis in dynamic
    )
    check = "%limit0 = arith.addi %size0, %zero : i64\n"
    for place in range(1, count):
        check += f"""%along{place} = linalg.index {rank - 1} : index
          %place{place} = arith.constant {place} : index
          %is{place} = arith.cmpi eq, %along{place}, %place{place} : index
          %limit{place} = arith.select %is{place}, %size{place}, %limit{place - 1} : i64
        """
    is_wide, limit = element == "i64", f"%limit{count - 1}"
    wide, safe = ("%index", "%safe") if is_wide else ("%wide", "%narrow")
    if not is_wide:
        check += f"%wide = arith.extsi %index : {element} to i64\n"
    check += f"""%is_negative = arith.cmpi slt, {wide}, %zero : i64
      %shift = arith.select %is_negative, {limit if allows_negative else "%zero"}, %zero : i64
      %shifted = arith.addi {wide}, %shift : i64
      %is_before = arith.cmpi slt, %shifted, %zero : i64
      %is_past = arith.cmpi sge, %shifted, {limit} : i64
      %is_outside = arith.ori %is_before, %is_past : i1"""
    limits = ", ".join(f"%size{place}: i64" for place in range(count))
    return f"""func.func @guard(%indices: {kind}, {limits}) -> ({kind}, {FLAG}) {{
      %zero = arith.constant 0 : i64
      %clear = arith.constant 0 : i32
      %set = arith.constant 1 : i32
      {sizes}
      %empty = tensor.empty({", ".join(f"%length{axis}" for axis in dynamic)}) : {kind}
      %result = linalg.generic {{indexing_maps = [{same}, {same}], {_loops("parallel", rank)}}}
          ins(%indices : {kind}) outs(%empty : {kind}) {{
        ^bb0(%index: {element}, %unused: {element}):
          {check}
          %safe = arith.select %is_outside, %zero, %shifted : i64
          {"" if is_wide else f"%narrow = arith.trunci %safe : i64 to {element}"}
          linalg.yield {safe} : {element}
      }} -> {kind}
      %unset = tensor.empty() : {FLAG}
      %cleared = linalg.fill ins(%clear : i32) outs(%unset : {FLAG}) -> {FLAG}
      %flag = linalg.generic {{indexing_maps = [{same}, {scalar}], {_loops("reduction", rank)}}}
          ins(%indices : {kind}) outs(%cleared : {FLAG}) {{
        ^bb0(%index: {element}, %so_far: i32):
          {check}
          %own = arith.select %is_outside, %set, %clear : i32
          %any = arith.ori %so_far, %own : i32
          linalg.yield %any : i32
      }} -> {FLAG}
      return %result, %flag : {kind}, {FLAG}
    }}"""


def first_flag(messages: Sequence[str]) -> str:
    """Refuse a call with the message of the first flag that is set. The host reads one number."""
    places = range(len(messages))
    choices = "".join(
        f"""%is_set{place} = arith.cmpi ne, %value{place}, %first{len(places)} : i32
          %first{place} = arith.select %is_set{place}, %number{place}, %first{place + 1} : i32
        """
        for place in reversed(places)
    )
    checks = "\n".join(
        f"%is_not{place} = arith.cmpi ne, %found, %number{place} : i32\n"
        + refusal(f"%is_not{place}", message)
        for place, message in enumerate(messages)
    )
    numbers = "\n".join(f"%number{place} = arith.constant {place + 1} : i32" for place in places)
    maps = ", ".join(["affine_map<() -> ()>"] * (len(places) + 1))
    return f"""func.func @guard({", ".join(f"%flag{p}: {FLAG}" for p in places)}) {{
      %first{len(places)} = arith.constant 0 : i32
      {numbers}
      %empty = tensor.empty() : {FLAG}
      %first = linalg.generic {{indexing_maps = [{maps}], iterator_types = []}}
          ins({", ".join(f"%flag{p}" for p in places)} : {", ".join([FLAG] * len(places))})
          outs(%empty : {FLAG}) {{
        ^bb0({"".join(f"%value{p}: i32, " for p in places)}%unused: i32):
          {choices}
          linalg.yield %first0 : i32
      }} -> {FLAG}
      %found = tensor.extract %first[] : {FLAG}
      {checks}
      return
    }}"""


def _loops(kind: str, count: int) -> str:
    kinds = ", ".join([f'"{kind}"'] * count)
    return f"iterator_types = [{kinds}]"
