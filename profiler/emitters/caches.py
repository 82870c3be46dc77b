"""Torch-dialect functions on a cache that has room to grow, whose bodies are put into a model."""

from .guards import refusal


def positions(kind: str, axis: int) -> str:
    """Count the positions of a tensor along an axis."""
    return f"""func.func @positions(%tensor: {kind}) -> !torch.int {{
      %axis = torch.constant.int {axis}
      %count = torch.aten.size.int %tensor, %axis : {kind}, !torch.int -> !torch.int
      return %count : !torch.int
    }}"""


def prefix(storage: str, axis: int, result: str) -> str:
    """Take the positions of a cache that are in use. One of f16 may give f32."""
    stored = result.rpartition(",")[0] + "," + storage.rpartition(",")[2]
    widening = f"""%f32 = torch.constant.int 6
      %wide = torch.prims.convert_element_type %used, %f32 : {stored}, !torch.int -> {result}"""
    return f"""func.func @prefix(%storage: {storage}, %length: !torch.int) -> {result} {{
      %axis = torch.constant.int {axis}
      %zero = torch.constant.int 0
      %one = torch.constant.int 1
      %used = torch.aten.slice.Tensor %storage, %axis, %zero, %length, %one
          : {storage}, !torch.int, !torch.int, !torch.int, !torch.int -> {stored}
      {"" if stored == result else widening}
      return {"%used" if stored == result else "%wide"} : {result}
    }}"""


def room(new: str, axis: int, capacity: int) -> str:
    """Refuse new positions after the first `length`, unless they end at `end` and fit."""
    return f"""func.func @room(%new: {new}, %length: !torch.int, %end: !torch.int) {{
      %axis = torch.constant.int {axis}
      %count = torch.aten.size.int %new, %axis : {new}, !torch.int -> !torch.int
      %own_end = torch.aten.add.int %length, %count : !torch.int, !torch.int -> !torch.int
      %needed = torch_c.to_i64 %own_end
      %agreed = torch_c.to_i64 %end
      %capacity = arith.constant {capacity} : i64
      %agrees = arith.cmpi eq, %needed, %agreed : i64
      {refusal("%agrees", "the caches grow by different amounts")}
      %fits = arith.cmpi sle, %needed, %capacity : i64
      {refusal("%fits", f"the cache is full: it has room for {capacity} positions")}
      return
    }}"""


def append(storage: str, new: str, axis: int) -> str:
    """Write new positions from `length` to `end`."""
    scalars = "%length: !torch.int, %end: !torch.int"
    return f"""func.func @append(%storage: {storage}, %new: {new}, {scalars}) -> {storage} {{
      %axis = torch.constant.int {axis}
      %one = torch.constant.int 1
      %updated = torch.aten.slice_scatter %storage, %new, %axis, %length, %end, %one
          : {storage}, {new}, !torch.int, !torch.int, !torch.int, !torch.int -> {storage}
      return %updated : {storage}
    }}"""


GROWN_LENGTH = """func.func @grown(%length: !torch.int, %count: !torch.int)
    -> (!torch.int, !torch.vtensor<[],si64>) {
  %end = torch.aten.add.int %length, %count : !torch.int, !torch.int -> !torch.int
  %tensor = torch.prim.NumToTensor.Scalar %end : !torch.int -> !torch.vtensor<[],si64>
  return %end, %tensor : !torch.int, !torch.vtensor<[],si64>
}"""
