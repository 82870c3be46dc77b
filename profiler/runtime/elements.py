"""Element types as numpy knows them."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "tf32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "i32": np.dtype(np.int32),
    "i8": np.dtype(np.int8),
    # Those below occur only in the inputs and results of models.
    "i64": np.dtype(np.int64),
    "i16": np.dtype(np.int16),
    "i1": np.dtype(np.bool_),
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
FLOAT_ELEMENTS = ("f64", "f32", "tf32", "f16", "bf16")


def with_sign(result: Array, element: str) -> Array:
    """View a result as the type that the source gave it, since IREE's integers have no sign."""
    is_integer = element.startswith(("i", "ui")) and element in NUMPY_TYPES
    return result.view(NUMPY_TYPES[element]) if is_integer else result
