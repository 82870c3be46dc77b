"""Non-maximum suppression: the best boxes of each class that do not overlap better ones."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.arrays import Array
from ..core.errors import ProfilerError
from ..core.sizes import Shape, Size, crossed
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Operands
from ..emitters.suppression import suppression_loop
from .base import Operand
from .cases import Case
from .names import SHAPE_PATTERN, SIZE_PATTERN, parse_sizes_of_name
from .sequential import Sequential

_SIZES = ("images", "classes", "boxes")
_MOST_BOXES = 2**24
"""Kernels count boxes in f32."""


@dataclass(frozen=True)
class Suppression(Sequential):
    """A box is its two lowest and its two highest coordinates. The thresholds are the overlap that
    drops a box, and the score that one has to pass. The result lists the boxes that are kept,
    the best first, up to `limit` of them, and then holds -1."""

    images: int
    classes: int
    boxes: int
    places: int = 0
    """The result has room for so many boxes of a class, or at 0 for all."""

    kinds = ("suppression",)
    dynamic_fields = _SIZES
    example = "suppression_1x80x8400_f32_top100: images, classes, boxes, and the most that are kept"

    def __post_init__(self) -> None:
        if self.boxes > _MOST_BOXES:
            raise ProfilerError(f"a suppression takes at most {_MOST_BOXES:,} boxes.")
        super().__post_init__()

    @classmethod
    def from_name(cls, kind: str, rest: str) -> "Suppression | None":
        match = re.fullmatch(f"({SHAPE_PATTERN})_f32(?:_top({SIZE_PATTERN}))?", rest)
        if not match or len(sizes := parse_sizes_of_name(match[1])) != len(_SIZES):
            return None
        return cls.sized(kind, **dict(zip(_SIZES, sizes, strict=True)), places=int(match[2] or 0))

    @classmethod
    def of_operands(cls, kind: str, form: Sequence[str], shapes: Sequence[Shape]) -> "Suppression":
        return cls.sized(kind, **dict(zip(_SIZES, shapes[0], strict=True)), places=int(form[0]))

    @property
    def name(self) -> str:
        top = f"_top{self.places}" if self.places else ""
        return f"{self.kind}_{crossed(map(self.size, _SIZES))}_f32{top}"

    @property
    def width(self) -> Size:
        return self.places or self.size("boxes")

    @property
    def inputs(self) -> list[Operand]:
        images, classes, boxes = map(self.size, _SIZES)
        return [
            Operand("scores", (images, classes, boxes), "f32"),
            Operand("corners", (images, boxes, 4), "f32"),
            Operand("thresholds", (2,), "f32"),
            Operand("limit", (1,), "i32"),
        ]

    @property
    def outputs(self) -> list[Operand]:
        return [Operand("kept", (self.size("images"), self.size("classes"), self.width), "i32")]

    @property
    def flops(self) -> int:
        """The rest of the work depends on the values."""
        return self.images * self.classes * self.boxes

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        """It computes in f32, since a last bit can decide."""
        scores, corners, (overlap, least) = (each.astype(np.float32) for each in arrays[:3])
        kept = np.full((*scores.shape[:2], self.places or scores.shape[2]), -1, np.int32)
        for group in np.ndindex(scores.shape[:2]):
            order = np.argsort(-scores[group], kind="stable")
            order = order[scores[group][order] > least]
            for place in range(min(kept.shape[2], arrays[3][0])):
                if not order.size:
                    break
                kept[group][place] = order[0]
                low, high = np.split(corners[group[0], order], 2, 1)
                sides = np.minimum(high, high[0]) - np.maximum(low, low[0])
                shared, areas = np.maximum(sides, 0).prod(1), (high - low).prod(1)
                with np.errstate(all="ignore"):
                    order = order[1:][~(shared / (areas + areas[0] - shared) > overlap)[1:]]
        return [kept]

    def sample_arguments(self) -> list[Array]:
        """Some dozens of boxes of each class pass, and scores are coarse enough to tie."""
        scores, corners, *_ = super().sample_arguments()
        corners[..., 2:] = corners[..., :2] + abs(corners[..., 2:])
        thresholds = np.array([0.2, max(1 - 100 / self.boxes, -0.7)], np.float32)
        return [np.round(scores, 3), corners, thresholds, np.array([40], np.int32)]

    def case_of(self, label: str, arrays: Sequence[Array]) -> Case:
        return replace(super().case_of(label, arrays), relative=0)

    def cases_in_range(self) -> list[Case]:
        return self.separate_cases({"images": 2, "classes": 2, "boxes": 1000})

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        return [suppression_loop(function, given.tensors, self.width)]
