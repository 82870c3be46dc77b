"""A small writer of MLIR text: fresh names, typed values and nesting."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ..core.elements import is_float
from ..core.sizes import Polynomial, Shape, Size, Variable, variables_of

Index = Size
MINUS_INFINITY = "0xFF800000"
"""As a literal of f32."""


def variable(name: str) -> Polynomial:
    """Return the index that an SSA value holds."""
    return Polynomial.of(Variable(name))


def signless(element: str) -> str:
    """Return the type as MLIR stores it: there, ops have a sign or a precision, and types don't."""
    return element.removeprefix("u").removeprefix("t")


def tensor_type(shape: Sequence[Size], element: str) -> str:
    sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in shape)
    return f"tensor<{sizes}{signless(element)}>"


def zero_literal(element: str) -> str:
    return "0.0" if is_float(element) else "0"


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape
    element: str

    @property
    def type(self) -> str:
        return tensor_type(self.shape, self.element)


def names_of(tensors: Sequence[Tensor]) -> str:
    return ", ".join(tensor.name for tensor in tensors)


def types_of(tensors: Sequence[Tensor]) -> str:
    return ", ".join(tensor.type for tensor in tensors)


def _result_types(tensors: Sequence[Tensor]) -> str:
    return types_of(tensors) if len(tensors) == 1 else f"({types_of(tensors)})"


class Block:
    """A block collects the lines of one function's body."""

    index_type = "index"

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._constants: dict[str, str] = {}
        self._uses: Counter[str] = Counter()
        self._depth = 0
        self._indices: dict[Polynomial, str] = {}

    def fresh(self, hint: str) -> str:
        self._uses[hint] += 1
        return f"%{hint}" if self._uses[hint] == 1 else f"%{hint}_{self._uses[hint] - 1}"

    def prelude(self) -> "Block":
        """Start a block for what goes before this one, with names that do not clash."""
        block = Block()
        block._uses = self._uses
        return block

    def line(self, text: str) -> None:
        self._lines.extend("  " * self._depth + line for line in text.splitlines())

    def value(self, hint: str, text: str) -> str:
        name = self.fresh(hint)
        self.line(f"{name} = {text}")
        return name

    def constant(self, hint: str, literal: str) -> str:
        """Return a constant, which is defined once at the top of the function."""
        if literal not in self._constants:
            self._constants[literal] = self.fresh(hint)
        return self._constants[literal]

    def is_number(self, value: str) -> bool:
        """Tell whether the value is a constant that is written in decimal, and so is no NaN."""
        return any(name == value and "<0x" not in text for text, name in self._constants.items())

    def zero(self, element: str) -> str:
        return self.constant("zero", f"{zero_literal(element)} : {signless(element)}")

    @contextmanager
    def nested(self, header: str, footer: str = "}") -> Iterator[None]:
        visible = dict(self._indices)
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1
        self.line(footer)
        self._indices = visible

    def index(self, index: Index) -> str:
        """Return the SSA value that holds an index. A variable's name is that of its value."""
        if isinstance(index, int):
            return self.constant(f"c{index}".replace("-", "_"), f"{index} : {self.index_type}")
        if index not in self._indices:
            self._indices[index] = self._compute(index)
        return self._indices[index]

    def _compute(self, index: Polynomial) -> str:
        if index.offset:
            return self._binary("addi", Polynomial(index.terms), index.offset)
        *rest, (monomial, factor) = index.terms
        if rest:
            return self._binary("addi", Polynomial(rest), Polynomial([(monomial, factor)]))
        if factor != 1:
            return self._binary("muli", Polynomial([(monomial, 1)]), factor)
        if len(monomial) == 1 and monomial[0].division:
            return self._binary("divui", *monomial[0].division)
        if len(monomial) == 1:
            return monomial[0].name
        return self._binary("muli", Polynomial([(monomial[:-1], 1)]), Polynomial.of(monomial[-1]))

    def _binary(self, op: str, left: Index, right: Index) -> str:
        return self.value(
            "i", f"arith.{op} {self.index(left)}, {self.index(right)} : {self.index_type}"
        )

    def dynamic_sizes(self, shape: Sequence[Size]) -> str:
        return ", ".join(self.index(size) for size in shape if not isinstance(size, int))

    def sized(self, shaped_type: str, shape: Sequence[Size]) -> str:
        """Write a type with its dynamic sizes, as IREE's own ops take it."""
        sizes = self.dynamic_sizes(shape)
        return f"{shaped_type}{{{sizes}}}" if sizes else shaped_type

    def text(self, indent: int) -> str:
        constants = [f"{name} = arith.constant {text}" for text, name in self._constants.items()]
        return "\n".join(" " * indent + line for line in constants + self._lines)


class Function(Block):
    """A function on tensors also carries what its recipe needs beside it in the module."""

    def __init__(
        self, symbol: str, *, sets_weights_apart: bool = False, is_labelled: bool = False
    ) -> None:
        super().__init__()
        self.symbol = symbol
        self.is_labelled = is_labelled
        """If so, configs carry the symbol, which tells them from others like them in a model."""
        self.weights = Function(symbol) if sets_weights_apart else self
        """Work on constant operands alone goes here, so that it is done ahead of time."""
        self.weights._uses = self._uses
        self.defined: list[Tensor] = []
        self.executables: list[str] = []
        self.evidence: list[str] = []
        """The compiler's configured IR holds these texts if the config took effect."""

    def tensor(self, hint: str, text: str, shape: Sequence[Size], element: str) -> Tensor:
        """Define a tensor by `text`, which ends where the result type belongs."""
        return self.define(hint, f"{text} {tensor_type(shape, element)}", shape, element)

    def define(self, hint: str, text: str, shape: Sequence[Size], element: str) -> Tensor:
        self.defined.append(Tensor(self.value(hint, text), tuple(shape), element))
        return self.defined[-1]

    def call(
        self, symbol: str, arguments: Sequence[Tensor], like: Sequence[Tensor]
    ) -> list[Tensor]:
        results = [replace(each, name=self.fresh("returned")) for each in like]
        self.line(
            f"{names_of(results)} = func.call @{symbol}({names_of(arguments)}) : "
            f"({types_of(arguments)}) -> {_result_types(results)}"
        )
        return results

    def definition(
        self,
        symbol: str,
        arguments: Sequence[Tensor],
        results: Sequence[Tensor],
        sizes: Sequence[Variable] = (),
    ) -> str:
        """Write the function. It takes `sizes` after its arguments, and reads other variables from
        their shapes."""
        parameters = [f"{argument.name}: {argument.type}" for argument in arguments]
        parameters += [f"{each.name}: index" for each in sizes]
        head, known = Block(), set(sizes)
        for argument in arguments:
            for axis, size in enumerate(argument.shape):
                for each in set(variables_of([size])) - known:
                    if size == Polynomial.of(each):
                        at = head.constant("axis", f"{axis} : index")
                        head.line(
                            f"{each.name} = tensor.dim {argument.name}, {at} : {argument.type}"
                        )
                        known.add(each)
        ending = f"  return {names_of(results)} : {types_of(results)}"
        body = "\n".join(filter(None, [head.text(2), self.text(2), ending]))
        signature = f"@{symbol}({', '.join(parameters)}) -> {_result_types(results)}"
        return f"func.func {signature} {{\n{body}\n}}"

    def empty(self, shape: Sequence[Size], element: str) -> Tensor:
        return self.tensor("empty", f"tensor.empty({self.dynamic_sizes(shape)}) :", shape, element)

    def table(self, rows: Sequence[Sequence[float]], element: str) -> Tensor:
        text = ", ".join(f"[{', '.join(f'{value:.17e}' for value in row)}]" for row in rows)
        shape = (len(rows), len(rows[0]))
        return self.tensor("table", f"arith.constant dense<[{text}]> :", shape, element)

    def zeros(self, shape: Sequence[Size], element: str) -> Tensor:
        return self.filled(shape, element)

    def filled(self, shape: Sequence[Size], element: str, value: str = "") -> Tensor:
        empty = self.empty(shape, element)
        fill = (
            f"linalg.fill ins({value or self.zero(element)} : {signless(element)}) "
            f"outs({empty.name} : {empty.type})"
        )
        return self.tensor("zeros", f"{fill} ->", shape, element)


def conversion(source: str, result: str) -> list[tuple[str, str]]:
    """List the ops that convert a number which both types hold, each with the type that it
    gives."""
    sign, given, wanted = (
        "ui" if source.startswith("u") else "si",
        signless(source),
        signless(result),
    )
    if given == wanted:
        return []
    if is_float(given) and not is_float(wanted):
        return [("arith.fptosi", "i32"), *conversion("i32", wanted)]
    if is_float(wanted) and not is_float(given):
        return [(f"arith.{sign}tofp", wanted)]
    widens = int(given.lstrip("bfi")) < int(wanted.lstrip("bfi"))
    ops = ("truncf", "extf") if is_float(given) else ("trunci", f"ext{sign}")
    return [(f"arith.{ops[widens]}", wanted)]
