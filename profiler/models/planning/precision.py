"""The precision that a user asks for, and the plan that says which part runs in which."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from math import inf
from typing import Self

import numpy as np

from ...core.arrays import Array
from ...core.errors import ProfilerError, unknown
from ...results.tuned_json import TunedCalibration, TunedPart, TunedPrecision

EXACT, AUTO = "exact", "auto"
MODES = (EXACT, "bf16", "int8", AUTO)
DEFAULT_MAX_ERROR = 0.01
Metric = Callable[[list[Array], list[Array]], float]
"""Scores one sample's outputs against the expected ones."""


class Form(StrEnum):
    """How a part's operands are rounded. Its sums and its result stay in f32."""

    F32 = "f32"
    BF16 = "bf16"
    INT8 = "int8"
    BF16_WEIGHTS = "bf16_weights"
    INT8_WEIGHTS = "int8_weights"
    INT4_WEIGHTS = "int4_weights"


@dataclass(frozen=True)
class Precision:
    mode: str | None = None
    """Without a mode, a build follows the plan that it is given, or else is exact."""
    max_error: float | None = None
    metric: Metric | None = None

    def __post_init__(self) -> None:
        if self.mode is not None and self.mode not in MODES:
            raise unknown("precision", self.mode, MODES)
        if self.mode != AUTO and self.max_error is not None:
            raise ProfilerError("--max-error bounds the search of --precision=auto. Add that.")
        if self.max_error is not None and not 0 <= self.max_error < inf:
            raise ProfilerError(f"--max-error must be 0 or more, not {self.max_error}.")
        if self.metric is not None and not callable(self.metric):
            raise ProfilerError("metric must be a function of the outputs and the expected ones.")

    @property
    def narrows(self) -> bool:
        return self.mode not in (None, EXACT)

    @property
    def bound(self) -> float | None:
        if self.mode != AUTO:
            return None
        return DEFAULT_MAX_ERROR if self.max_error is None else self.max_error

    def check_samples(self, count: int) -> None:
        if self.mode == AUTO and count < 2:
            reason = "one sample cannot both choose a plan and judge it"
            if not count:
                reason = "the error on made-up inputs says nothing of that on real ones"
            raise ProfilerError(
                f"--precision=auto needs real samples, since {reason}. Give --inputs a folder "
                "with an .npz file for each, 16 or more if you can."
            )


@dataclass(frozen=True, eq=False)
class Calibration:
    """Each channel of an activation is moved by its centre and multiplied by its factor before it
    is rounded. The weights make up for both."""

    centres: Array
    factors: Array
    zero: int | None = None
    """With a zero point the range is fixed, and the centres only correct the weights' rounding.
    Without, each row's range is found at run time."""


@dataclass(frozen=True)
class NarrowedPart:
    name: str
    """`name` has only the sizes of weights, so it holds for any size of input."""
    form: Form = Form.F32
    calibration: Calibration | None = None


@dataclass(frozen=True)
class PrecisionPlan:
    """There is a part for each that could be narrowed, in program order."""

    mode: str
    parts: tuple[NarrowedPart, ...]
    max_error: float | None = None
    """`max_error` is a relative L2 error that the plan was found to keep."""
    weights_digest: str = ""
    """The calibrations are for these weights."""

    @property
    def forms(self) -> Mapping[int, Form]:
        return {place: part.form for place, part in enumerate(self.parts) if part.form != Form.F32}

    @classmethod
    def from_json(cls, stated: TunedPrecision) -> Self:
        parts = tuple(map(_part_from_json, stated.parts))
        return cls(stated.mode, parts, stated.max_error, stated.weights_sha256)

    def to_json(self) -> TunedPrecision:
        return TunedPrecision(
            mode=self.mode,
            max_error=self.max_error,
            weights_sha256=self.weights_digest,
            parts=list(map(_part_to_json, self.parts)),
        )


def _part_from_json(stated: TunedPart) -> NarrowedPart:
    if stated.precision not in list(Form):
        raise unknown("precision", stated.precision, list(Form))
    if not (own := stated.calibration):
        return NarrowedPart(stated.name, Form(stated.precision))
    centres, factors = _floats(own.centres), _floats(own.factors)
    is_whole = centres.size == factors.size and np.isfinite([centres, factors]).all()
    if not is_whole or (factors <= 0).any():
        raise ProfilerError(f"the calibration of {stated.name} is damaged.")
    calibration = Calibration(centres, factors, own.zero_point)
    return NarrowedPart(stated.name, Form(stated.precision), calibration)


def _floats(data: bytes) -> Array:
    return np.frombuffer(data, "<f4", len(data) // 4)


def _part_to_json(part: NarrowedPart) -> TunedPart:
    stated = TunedPart(name=part.name, precision=part.form.value)
    if own := part.calibration:
        centres, factors = (each.astype("<f4").tobytes() for each in (own.centres, own.factors))
        stated.calibration = TunedCalibration.model_construct(
            centres=centres, factors=factors, zero_point=own.zero
        )
    return stated


Samples = Mapping[str, Mapping[str, Array]]
"""Each sample's inputs, by the name that messages call the sample."""
