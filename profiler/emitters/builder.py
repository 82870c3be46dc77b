"""A small writer of MLIR text: fresh names, typed values and nesting."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..core.dtypes import is_float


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

    def __init__(self, symbol: str) -> None:
        super().__init__()
        self.symbol = symbol
        self.executables: list[str] = []
        self.evidence: list[str] = []
        """Text that the compiler's configured IR holds if the config took effect."""

    def tensor(self, hint: str, text: str, shape: Sequence[int], element: str) -> Tensor:
        """Define a tensor by `text`, which ends where the result type belongs."""
        return Tensor(
            self.value(hint, f"{text} {tensor_type(shape, element)}"), tuple(shape), element
        )

    def empty(self, shape: Sequence[int], element: str) -> Tensor:
        return self.tensor("empty", "tensor.empty() :", shape, element)

    def zeros(self, shape: Sequence[int], element: str) -> Tensor:
        empty = self.empty(shape, element)
        fill = (
            f"linalg.fill ins({self.zero(element)} : {element}) outs({empty.name} : {empty.type})"
        )
        return self.tensor("zeros", f"{fill} ->", shape, element)
