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


def equality(message: str) -> str:
    """Refuse a call in which two sizes differ."""
    return f"""func.func @guard(%first: index, %second: index) {{
      %are_equal = arith.cmpi eq, %first, %second : index
      {refusal("%are_equal", message)}
      return
    }}"""


def safe_indices(shape: Sequence[str], element: str, count: int, allows_negative: bool) -> str:
    """Take a torch tensor of indices and `count` sizes, and return safe indices and a flag.

    Indices are clamped, and a negative one is counted from the end. With several sizes, the last
    axis of the indices has a coordinate for each. The indices pass through torch's ops alone:
    IREE infers sizes only through those, and broadcasts only a size that it knows to be 1.
    """
    given, mask = (f"!torch.vtensor<[{','.join(shape)}],{each}>" for each in (f"s{element}", "i1"))
    along = [str(count)] if count > 1 else []
    bound = f"!torch.vtensor<[{''.join(along)}],s{element}>"
    plain, plain_bound = (f"tensor<{'x'.join([*each, element])}>" for each in (shape, along))
    lines = [f"%{name} = arith.constant {n} : {element}" for name, n in (("zero", 0), ("one", 1))]
    for place in range(count):
        narrow = "arith.bitcast" if element == "i64" else "arith.trunci"
        lines += [
            f"%limit{place} = {narrow} %size{place} : i64 to {element}",
            f"%high{place} = arith.subi %limit{place}, %one : {element}",
            f"%low{place} = arith.subi %zero, %{f'limit{place}' if allows_negative else 'zero'}"
            f" : {element}",
        ]
    for name in ("low", "high", "limit"):
        elements = ", ".join(f"%{name}{place}" for place in range(count))
        lines += [
            f"%{name}s = tensor.from_elements {elements} : {plain_bound}",
            f"%{name} = torch_c.from_builtin_tensor %{name}s : {plain_bound} -> {bound}",
        ]
    loops = [f"d{axis}" for axis in range(len(shape))]
    used = (loops, *[loops[-1:] if along else []] * 2, [])
    maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(each)})>" for each in used)
    kinds, setup = ", ".join(['"reduction"'] * len(shape)), "\n".join(lines)
    sizes = ", ".join(f"%size{place}: i64" for place in range(count))
    return f"""func.func @guard(%indices: {given}, {sizes}) -> ({given}, {FLAG}) {{
      {setup}
      %int0 = torch.constant.int 0
      %int1 = torch.constant.int 1
      %raised = torch.aten.maximum %indices, %low : {given}, {bound} -> {given}
      %clamped = torch.aten.minimum %raised, %high : {given}, {bound} -> {given}
      %is_negative = torch.aten.lt.Scalar %clamped, %int0 : {given}, !torch.int -> {mask}
      %shifted = torch.aten.add.Tensor %clamped, %limit, %int1
          : {given}, {bound}, !torch.int -> {given}
      %wrapped = torch.aten.where.self %is_negative, %shifted, %clamped
          : {mask}, {given}, {given} -> {given}

      %clear = arith.constant 0 : i32
      %set = arith.constant 1 : i32
      %unset = tensor.empty() : {FLAG}
      %cleared = linalg.fill ins(%clear : i32) outs(%unset : {FLAG}) -> {FLAG}
      %plain = torch_c.to_builtin_tensor %indices : {given} -> {plain}
      %flag = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
          ins(%plain, %lows, %highs : {plain}, {plain_bound}, {plain_bound})
          outs(%cleared : {FLAG}) {{
        ^bb0(%index: {element}, %least: {element}, %most: {element}, %so_far: i32):
          %is_before = arith.cmpi slt, %index, %least : {element}
          %is_past = arith.cmpi sgt, %index, %most : {element}
          %is_outside = arith.ori %is_before, %is_past : i1
          %own = arith.select %is_outside, %set, %clear : i32
          %any = arith.ori %so_far, %own : i32
          linalg.yield %any : i32
      }} -> {FLAG}
      return {"%wrapped" if allows_negative else "%clamped"}, %flag : {given}, {FLAG}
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
