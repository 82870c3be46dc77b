"""The inputs that a model is checked and timed on."""

import zipfile
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from math import inf, prod
from pathlib import Path

import numpy as np

from ..core.arrays import NUMPY_TYPES, Array
from ..core.errors import ProfilerError, summary_of
from ..core.files import describe_os_error
from ..core.limits import usable_memory
from ..core.sizes import fits, shape_label
from ..measure.verify import widened
from ..operations.cases import Case, random_array
from ..runtime.inputs import converted
from ..runtime.positions import CACHE_POSITION
from .signature import Input, Point, is_variable, sample_keys

# How far apart two right answers may be, by the least precise type that a model computes in.
RELATIVE_ERROR = {"bf16": 2**-4, "f16": 2**-7, "f32": 1e-4, "f64": 1e-10}
# An input with so few floats may hold settings, such as scales, whose order matters.
_MOST_SETTINGS = 16
NUDGE, _FACTORS = 2.0**-20, 65_537
MASKED = 1e30
"""Masks leave values of this size, which say nothing of the scale that a model computes at."""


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


def read_samples(path: Path) -> dict[str, dict[str, Array]]:
    """Read a file of one call's inputs, or each such file in a folder, by its path."""
    if not path.is_dir():
        return {str(path): read_npz(path)}
    try:
        found = sorted(each for each in path.iterdir() if each.suffix.lower() == ".npz")
    except OSError as error:
        raise ProfilerError(f"cannot read {describe_os_error(error, path)}") from error
    if not (files := [each for each in found if not each.name.startswith(".")]):
        raise ProfilerError(f"{path} holds no .npz file. Save each sample with numpy.savez.")
    return {str(each): read_npz(each) for each in files}


def sample_inputs(
    inputs: Sequence[Input], given: Mapping[str, Array], point: Point | None = None, seed: int = 0
) -> list[Array]:
    """Make one call's inputs. A sample is cut short or repeated along its dynamic dimensions."""
    shapes = [each.sizes(point or {}) for each in inputs]
    for each in inputs:
        if each.element not in NUMPY_TYPES:
            raise ProfilerError(
                f"its input {each.name} has the type {each.element}, which cannot be fed."
            )
    size = sum(
        prod(s) * NUMPY_TYPES[each.element].itemsize for each, s in zip(inputs, shapes, strict=True)
    )
    if 8 * size > usable_memory():
        raise ProfilerError(f"its inputs take {size / 2**30:.1f} GiB. Use smaller dimensions.")
    random, arrays = np.random.default_rng(seed), []
    for each, shape, key in zip_longest(inputs, shapes, sample_keys(inputs, list(given))):
        array = fitted(each, given[key], {}) if key else np.zeros(0)
        if each.name == CACHE_POSITION and len(shape) == 1:  # Each token needs a place of its own.
            array, key = (
                np.arange(shape[0], dtype=NUMPY_TYPES[each.element])
                + array[:1].sum(dtype=NUMPY_TYPES[each.element]),
                each.name,
            )
        if array.shape != shape and array.size:
            array = array[np.ix_(*map(np.mod, map(np.arange, shape), array.shape))]
        arrays.append(array if key and array.shape == shape else _made_up(each, shape, random))
    return arrays


def varied(
    inputs: Sequence[Input], arrays: Sequence[Array], kept: Container[str] = ()
) -> list[Array]:
    """Make another call from a sample, with padded masks, shorter lengths and shuffled floats.
    Each input keeps to values that are likely to be as valid as the sample's."""
    random, changed = np.random.default_rng(1), []
    for each, array in zip(inputs, arrays, strict=True):
        if each.name in kept:
            pass
        elif _is_mask(each) and array.ndim:
            lengths = random.integers(1, max(2, array.shape[-1]), (*array.shape[:-1], 1))
            array = np.where(np.arange(array.shape[-1]) < lengths, array, np.zeros_like(array))
        elif each.element in RELATIVE_ERROR and array.size > _MOST_SETTINGS:
            array = random.permutation(array.ravel()).reshape(array.shape)
        elif _holds_lengths(each, array) and each.name != CACHE_POSITION:
            array = random.integers(1, np.maximum(2, array), array.shape)
        changed.append(np.asarray(array, NUMPY_TYPES[each.element]))
    return changed


def nudged(array: Array) -> Array:
    """Move f32 values by a few of their last places, as another order of summing would.
    Whole numbers stay, since they may be masks or counts."""
    if array.dtype != np.float32:
        return array
    factors = 1 + NUDGE * (2 * np.random.default_rng(array.size).random(_FACTORS, np.float32) - 1)
    moved = array * np.resize(factors, array.shape)
    return np.where(array == np.rint(array), array, moved)


def movement(output: Array, expected: Array) -> float:
    """Return the relative tolerance at which an output would just pass."""
    if output.shape != expected.shape:
        return inf
    if expected.dtype.kind in "biu":
        return 0.0 if np.array_equal(output, expected) else inf
    output, expected = widened(output), widened(expected)
    is_ordinary = abs(expected) < MASKED
    sizes = abs(expected[is_ordinary])
    typical = np.percentile(sizes[sizes > 0], 90) if sizes.any() else 1
    apart = abs(output[is_ordinary] - expected[is_ordinary]) / (sizes + typical)
    return float(np.nan_to_num(apart, nan=np.inf).max(initial=0))


def _is_mask(wanted: Input) -> bool:
    return "mask" in wanted.name.lower() or wanted.element == "i1"


def _holds_lengths(wanted: Input, array: Array) -> bool:
    """The lengths of a batch with no padding are all equal, whatever they are called."""
    if array.dtype.kind != "i" or array.itemsize == 1 or not array.size or array.min() < 1:
        return False
    return "len" in wanted.name.lower() or (array.ndim <= 1 and array.min() == array.max())


def fitted(wanted: Input, array: Array, sizes: Point) -> Array:
    """Convert a sample to its input's type. `sizes` collects the sizes of dynamic dimensions."""
    result = converted(array, wanted.element)
    # A sum follows from its terms, and a sample is cut or repeated to fit it.
    pairs = zip_longest(wanted.shape, array.shape[: len(wanted.shape)], fillvalue=-1)
    shape = tuple(s if isinstance(s, int) or is_variable(s) else own for s, own in pairs)
    if result is not None and fits(shape, array.shape, sizes):
        return result
    raise ProfilerError(
        f"its input {wanted.name} is {NUMPY_TYPES[wanted.element]} of shape "
        f"{shape_label(wanted.shape)}, and was given {array.dtype} of shape {array.shape}."
    )


def _made_up(wanted: Input, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Integers are often masks or indices. Ones mask nothing; 0 and 1 index nearly any table."""
    dtype = NUMPY_TYPES[wanted.element]
    if _is_mask(wanted):
        return np.ones(shape, dtype)
    if wanted.element in RELATIVE_ERROR:
        return np.asarray(random.standard_normal(shape, np.float32)).astype(dtype)
    if dtype.itemsize == 1:  # Bytes are data, and only their whole range shows an overflow.
        return random_array(random, shape, wanted.element)
    return np.asarray(random.integers(0, 2, shape)).astype(dtype)


@dataclass(frozen=True)
class ModelWorkload:
    """This workload holds its arrays, where an operation's makes them in the worker."""

    timed: Sequence[Sequence[Array]]
    """There is a list of inputs for each timed size."""
    checks: Sequence[Case] = ()
    varied: Sequence[Case] = ()
    """These join the checks if the reference accepts their inputs."""

    def inputs(self) -> list[Array]:
        return list(self.timed[0])

    def calls(self) -> list[list[Array]]:
        return list(map(list, self.timed))

    def weights(self) -> list[int]:
        return []

    def cases(self) -> list[Case]:
        return [replace(case, is_consumed=True) for case in self.checks]


@dataclass(frozen=True)
class Reference:
    """A reference holds the outputs that a model's own runtime gives for some calls."""

    runtime: str
    outputs: Sequence[Sequence[Array]]
    spreads: Sequence[Sequence[float]] = ()
    """For a quantised model, a right build may be this far from each output."""

    def only(self, places: Sequence[int]) -> "Reference":
        outputs = [[call[place] for place in places] for call in self.outputs]
        spreads = [[call[place] for place in places] for call in self.spreads]
        return replace(self, outputs=outputs, spreads=spreads)

    def at_last_position(self, place: int) -> "Reference":
        outputs = [
            [*call[:place], call[place][:, -1:].copy(), *call[place + 1 :]] for call in self.outputs
        ]
        return replace(self, outputs=outputs)


def sample_point(inputs: Sequence[Input], given: Mapping[str, Array]) -> Point:
    """Return the sizes that the samples give the dynamic dimensions."""
    point: Point = {}
    for each, key in zip(inputs, sample_keys(inputs, list(given)), strict=False):
        fitted(each, given[key], point)
    return point


def relative_error(elements: Iterable[str]) -> float:
    return max((RELATIVE_ERROR.get(element, 0) for element in elements), default=0)
