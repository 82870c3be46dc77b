"""Element types as numpy knows them, which the runtime defines."""

from ..runtime.elements import NUMPY_TYPES, Array

__all__ = ["NUMPY_TYPES", "Array"]
