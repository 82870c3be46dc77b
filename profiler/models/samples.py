"""The inputs that a model is checked and timed on."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from ..core.arrays import NUMPY_TYPES, Array
from ..core.errors import ProfilerError, summary_of
from ..core.files import describe_os_error
from ..core.limits import usable_memory
from ..operations.cases import Case
from .signature import Input, sample_keys

# How far apart two right answers may be, by the least precise type that a model computes in.
RELATIVE_ERROR = {"bf16": 2**-4, "f16": 2**-7, "f32": 1e-4, "f64": 1e-10}


def read_npz(path: Path) -> dict[str, Array]:
    cure = "Save the inputs with numpy.savez, each under its name."
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ProfilerError(f"{path} is not an .npz file. {cure}")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise ProfilerError(f"cannot read {describe_os_error(error, path)}") from error
    except (ValueError, zipfile.BadZipFile, EOFError, MemoryError) as error:
        raise ProfilerError(f"{path} cannot be read ({summary_of(error)}). {cure}") from None


def sample_inputs(inputs: Sequence[Input], given: Mapping[str, Array]) -> list[Array]:
    for each in inputs:
        if each.element not in NUMPY_TYPES:
            raise ProfilerError(
                f"its input {each.name} has the type {each.element}, which cannot be fed."
            )
    size = sum(prod(each.sizes) * NUMPY_TYPES[each.element].itemsize for each in inputs)
    if 8 * size > usable_memory():
        raise ProfilerError(f"its inputs take {size / 2**30:.1f} GiB. Use smaller dimensions.")
    if keys := sample_keys(inputs, list(given)):
        return [_fitted(each, given[key]) for each, key in zip(inputs, keys, strict=True)]
    random = np.random.default_rng(0)
    return [_made_up(each, random) for each in inputs]


def _fitted(wanted: Input, array: Array) -> Array:
    dtype = NUMPY_TYPES[wanted.element]
    if array.dtype.kind == "V" and array.itemsize == 2 and wanted.element == "bf16":
        array = array.view(dtype)  # An .npz file forgets this type.
    is_real = wanted.element in RELATIVE_ERROR
    if array.shape == wanted.sizes and (array.dtype.kind in "biuf" or array.dtype == dtype):
        with np.errstate(invalid="ignore"):
            converted = array.astype(dtype, copy=False)
        if is_real or (converted == array).all():
            return converted
    raise ProfilerError(
        f"its input {wanted.name} is {dtype} of shape {wanted.sizes}, and the sample is "
        f"{array.dtype} of shape {array.shape}."
    )


def _made_up(wanted: Input, random: np.random.Generator) -> Array:
    """Integers are often masks or indices. Ones mask nothing; 0 and 1 index nearly any table."""
    dtype, shape = NUMPY_TYPES[wanted.element], wanted.sizes
    if "mask" in wanted.name.lower() or wanted.element == "i1":
        return np.ones(shape, dtype)
    if wanted.element in RELATIVE_ERROR:
        return np.asarray(random.standard_normal(shape, np.float32)).astype(dtype)
    return np.asarray(random.integers(0, 2, shape)).astype(dtype)


@dataclass(frozen=True)
class ArrayWorkload:
    """Inputs that exist already, and the results that they should give."""

    arrays: Sequence[Array]
    expected: Sequence[Array] = ()
    relative: float = 0.0

    def inputs(self) -> list[Array]:
        return list(self.arrays)

    def weights(self) -> list[int]:
        return []

    def cases(self) -> list[Case]:
        return [
            Case(
                "the sample inputs",
                self.arrays,
                self.expected,
                relative=self.relative,
                is_consumed=True,
            )
        ]
