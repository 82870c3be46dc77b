"""The base of the kinds that take an epilogue."""

from abc import abstractmethod
from dataclasses import dataclass

from ..core.sizes import Shape
from ..emitters.epilogue import Epilogue
from .base import Operand, Operation


@dataclass(frozen=True)
class Fusing(Operation):
    """Such an operation's result has a batch, rows and columns, which an epilogue works on."""

    @property
    @abstractmethod
    def result_shape(self) -> Shape: ...

    @property
    @abstractmethod
    def result_dims(self) -> str:
        """A letter for each dimension of the result says if it is part of the batch, m or n."""

    def shape_along(self, dims: str) -> Shape:
        """Return the shape of a fused operand that varies along these of `result_dims`."""
        sizes = zip(self.result_shape, self.result_dims, strict=True)
        return tuple(size for size, dim in sizes if dim in dims)

    def fused_inputs(self, epilogue: Epilogue) -> list[Operand]:
        return [Operand("fused", self.shape_along(e.dims), e.element) for e in epilogue.operands]
