"""The gates of recurrent cells, on whole tensors or on vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Cells:
    """A cell takes each gate's share of the input and of the state, in ONNX's order."""

    apply: Callable[..., str]
    """Emits an op of the arith or math dialect."""
    number: Callable[[float], str]

    def add(self, left: str, right: str) -> str:
        return self.apply("arith.addf", left, right)

    def times(self, left: str, right: str) -> str:
        return self.apply("arith.mulf", left, right)

    def tanh(self, x: str) -> str:
        return self.apply("math.tanh", x)

    def sigmoid(self, x: str) -> str:
        one, power = self.number(1), self.apply("math.exp", self.apply("arith.negf", x))
        return self.apply("arith.divf", one, self.add(one, power))

    def rnn(self, share: str, recalled: str, is_rectified: bool) -> list[str]:
        total = self.add(share, recalled)
        if is_rectified:
            return [self.apply("arith.maximumf", total, self.number(0))]
        return [self.tanh(total)]

    def reset(self, share: str, recalled: str, x: str) -> str:
        """Apply a GRU's reset gate."""
        return self.times(self.sigmoid(self.add(share, recalled)), x)

    def gru(
        self, shares: Sequence[str], recalled: Sequence[str], state: str, bias: str | None
    ) -> list[str]:
        """Without a bias, the last of `recalled` is that of a state that was reset already."""
        update, last = self.sigmoid(self.add(shares[0], recalled[0])), recalled[2]
        if bias:
            last = self.reset(shares[1], recalled[1], self.add(last, bias))
        candidate = self.tanh(self.add(shares[2], last))
        rest = self.apply("arith.subf", self.number(1), update)
        return [self.add(self.times(rest, candidate), self.times(update, state))]

    def lstm(self, shares: Sequence[str], recalled: Sequence[str], memory: str) -> list[str]:
        *gates, candidate = map(self.add, shares, recalled)
        admit, show, keep = map(self.sigmoid, gates)
        memory = self.add(self.times(keep, memory), self.times(admit, self.tanh(candidate)))
        return [self.times(show, self.tanh(memory)), memory]
