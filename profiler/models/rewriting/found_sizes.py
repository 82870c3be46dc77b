"""Giving a variable to each size that depends on values, which kernels then take at run time."""

from collections.abc import Container, Iterator
from dataclasses import replace

from iree.compiler import ir

from ...core.errors import quoted
from ...core.sizes import (
    FOUND,
    Polynomial,
    Variable,
    count_of,
    highest,
    variables_of,
    with_values,
)
from ...emitters.guards import refusal
from ..graph.affine import linear_maps
from ..graph.graph import Graph
from ..graph.ir import Op, Value, defining_op, functions_of, node_names, producer, users_of
from ..graph.sizes import SizeAnalysis
from .editor import Editor, tidied

# A size with no bound of its own may grow until some tensor has this many elements.
_MOST_ELEMENTS = 2**27
_LEAST_LIMIT, _UNBOUNDED = 1024, 2**31 - 1
_CASTS = ("arith.index_cast", "arith.index_castui")


def with_found_sizes(graph: Graph) -> Graph:
    """Mark each such size with its range, and refuse a call in which it is outside that."""
    if all(graph.shape(value) is not None for op in graph.ops for value in op.results):
        return graph
    positive: set[Value] = set()
    while more := (finder := _Finder(graph, positive)).windowed() - positive:
        positive |= more
    editor = Editor(graph)
    for value, variable in finder.bounded().items():
        op, users = defining_op(value), users_of(value)
        following = ir.InsertionPoint.after(op).ref_operation
        (marked,) = editor.splice(_marker(value, variable, op), [value], following)
        for user in users:
            for place, operand in enumerate(user.operands):
                if operand == value:
                    user.operands[place] = marked
    return tidied(graph) if finder.roots else graph


def _marker(value: Value, variable: Variable, op: Op) -> str:
    node = next((f"its node {quoted(name, 200)}" for name in node_names(op.location)), "an op")
    low, high, kind = variable.low, variable.high, value.type
    message = f"the size that {node} computes from values must be in {low}..{high}"

    def cast(name: str, source: object, result: object) -> str:
        if str(source) == str(result):
            return f"arith.maxsi {name}, {name} : index"
        return f"arith.index_cast {name} : {source} to {result}"

    return f"""func.func @found(%given: {kind}) -> {kind} {{
      %size = {cast("%given", kind, "index")}
      %low = arith.constant {low} : index
      %high = arith.constant {high} : index
      %is_above = arith.cmpi sge, %size, %low : index
      %is_below = arith.cmpi sle, %size, %high : index
      %is_within = arith.andi %is_above, %is_below : i1
      {refusal("%is_within", message)}
      %found = "util.assume.int"(%size) {{
        assumptions = [[#util.int.assumption<umin = {low}, umax = {high}>]],
        found = array<i64: {low}, {high}>
      }} : (index) -> index
      %same = {cast("%found", "index", kind)}
      return %same : {kind}
    }}"""


class _Finder(SizeAnalysis):
    """Takes each size that it cannot infer for a new variable, and goes on."""

    def __init__(self, graph: Graph, positive: Container[Value]) -> None:
        super().__init__((), graph.sized_arguments)
        self.roots: dict[Variable, Value] = {}
        self._ops, functions = graph.ops, list(functions_of(graph.module).values())
        for op in graph.ops:
            for value in _sizes_given_to(op) if op.parent in functions else ():
                self._retry(value, set())
                root = _uncast(value)
                if self.integer(value) is None and producer(root) is not None:
                    variable = Variable(f"{FOUND}{len(self.roots)}", int(root in positive))
                    self.roots[variable], self.integers[root] = root, Polynomial.of(variable)
                    self._retry(value, set())
            if not any(result in self.integers for result in op.results):
                self.add(op)

    def _retry(self, value: Value, tried: set[Value]) -> None:
        """Analyse a scalar again, since it may follow from a variable that is newer than it."""
        op = producer(value)
        if op is None or value in tried or self.integer(value) is not None:
            return
        tried.add(value)
        if op.name.startswith(("arith.", "affine.", "math.")) or op.name == "tensor.from_elements":
            for operand in op.operands:
                self._retry(operand, tried)
            self.add(op)

    def windowed(self) -> set[Value]:
        """Return the sizes that would leave a window no step if they were 0. The source's runtime
        refuses that too."""
        found = set()
        for op in self._ops:
            has_window = any(len(terms) > 1 for each in linear_maps(op) or () for terms, _ in each)
            for size in (self.shape(op.results[0]) or ())[2:] if has_window else ():
                own = [each for each in variables_of([size]) if each in self.roots]
                if len(own) == 1 and highest(with_values(size, {own[0]: 0})) <= 0:
                    found.add(self.roots[own[0]])
        return found

    def bounded(self) -> dict[Value, Variable]:
        """Give each variable its own bound, or else a limit."""
        highs = {variable: self._bound(value) for variable, value in self.roots.items()}
        free = {variable for variable, high in highs.items() if high >= _UNBOUNDED}
        highs |= dict.fromkeys(free, _MOST_ELEMENTS)
        # An op with one input may be a broadcast, which takes no memory.
        computed = (op for op in self._ops if len(op.regions) and len(op.operands) > 2)
        shapes = {self.shape(value) for op in computed for value in op.results}
        for count in sorted((count_of(shape) for shape in shapes if shape), key=repr):
            own = [each for each in variables_of([count]) if each in free]
            while own and highest(with_values(count, highs)) > _MOST_ELEMENTS:
                if highs[largest := max(own, key=highs.__getitem__)] <= _LEAST_LIMIT:
                    break
                highs[largest] //= 2
        return {value: replace(v, high=max(highs[v], 2)) for v, value in self.roots.items()}

    def _bound(self, value: Value) -> int:
        op, size = producer(value), self.integer(value)
        if size is not None and not set(variables_of([size])) & set(self.roots):
            return highest(size)
        combine = {"arith.minsi": min, "arith.minui": min, "arith.maxsi": max}
        if op is not None and op.name in (*combine, *_CASTS):
            return combine.get(op.name, max)(map(self._bound, op.operands))
        return _UNBOUNDED


def _uncast(value: Value) -> Value:
    while (op := producer(value)) is not None and op.name in _CASTS:
        value = op.operands[0]
    return value


def _sizes_given_to(op: Op) -> Iterator[Value]:
    if op.name == "tensor.empty":
        yield from op.operands
    elif op.name in ("tensor.splat", "tensor.expand_shape"):
        yield from list(op.operands)[1:]
    elif op.name == "tensor.extract_slice":
        yield from op.opview.sizes
    elif op.name == "tensor.reshape" and (maker := producer(op.operands[1])):
        yield from maker.operands if maker.name == "tensor.from_elements" else ()
