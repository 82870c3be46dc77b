"""A small writer of MLIR text: fresh names, typed values and nesting."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ..core.elements import is_float


def tensor_type(shape: Sequence[int], element: str) -> str:
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def zero_literal(element: str) -> str:
    return "0.0" if is_float(element) else "0"


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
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
    """The body of one function."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._constants: dict[str, str] = {}
        self._uses: Counter[str] = Counter()
        self._depth = 0

    def fresh(self, hint: str) -> str:
        self._uses[hint] += 1
        return f"%{hint}" if self._uses[hint] == 1 else f"%{hint}_{self._uses[hint] - 1}"

    def line(self, text: str) -> None:
        self._lines.extend("  " * self._depth + line for line in text.splitlines())

    def value(self, hint: str, text: str) -> str:
        name = self.fresh(hint)
        self.line(f"{name} = {text}")
        return name

    def constant(self, hint: str, literal: str) -> str:
        """A constant, defined once at the top of the function."""
        if literal not in self._constants:
            self._constants[literal] = self.fresh(hint)
        return self._constants[literal]

    def zero(self, element: str) -> str:
        return self.constant("zero", f"{zero_literal(element)} : {element}")

    @contextmanager
    def nested(self, header: str, footer: str = "}") -> Iterator[None]:
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1
        self.line(footer)

    def text(self, indent: int) -> str:
        constants = [f"{name} = arith.constant {text}" for text, name in self._constants.items()]
        return "\n".join(" " * indent + line for line in constants + self._lines)


class Function(Block):
    """A function on tensors, and what its recipe needs beside it in the module."""

    def __init__(
        self, symbol: str, *, sets_weights_apart: bool = False, is_labelled: bool = False
    ) -> None:
        super().__init__()
        self.symbol = symbol
        self.is_labelled = is_labelled
        """Whether configs carry the symbol, to be told from others like them in a model."""
        self.weights = Function(symbol) if sets_weights_apart else self
        """Where work on constant operands alone goes, so that it is done ahead of time."""
        self.weights._uses = self._uses
        self.defined: list[Tensor] = []
        self.executables: list[str] = []
        self.evidence: list[str] = []
        """Text that the compiler's configured IR holds if the config took effect."""

    def tensor(self, hint: str, text: str, shape: Sequence[int], element: str) -> Tensor:
        """Define a tensor by `text`, which ends where the result type belongs."""
        return self.define(hint, f"{text} {tensor_type(shape, element)}", shape, element)

    def define(self, hint: str, text: str, shape: Sequence[int], element: str) -> Tensor:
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
        self, symbol: str, arguments: Sequence[Tensor], results: Sequence[Tensor]
    ) -> str:
        parameters = ", ".join(f"{argument.name}: {argument.type}" for argument in arguments)
        body = f"{self.text(2)}\n  return {names_of(results)} : {types_of(results)}"
        return f"func.func @{symbol}({parameters}) -> {_result_types(results)} {{\n{body}\n}}"

    def empty(self, shape: Sequence[int], element: str) -> Tensor:
        return self.tensor("empty", "tensor.empty() :", shape, element)

    def zeros(self, shape: Sequence[int], element: str) -> Tensor:
        empty = self.empty(shape, element)
        fill = (
            f"linalg.fill ins({self.zero(element)} : {element}) outs({empty.name} : {empty.type})"
        )
        return self.tensor("zeros", f"{fill} ->", shape, element)
