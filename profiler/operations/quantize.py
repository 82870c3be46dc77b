"""Quantising activations by the range that they have."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.arrays import Array
from ..emitters.epilogue import REDUCE, Epilogue, EpilogueWriter
from .base import Operand
from .cases import Case
from .epilogues import rounded, write_rounding
from .row_operation import RowOperation

LEAST_PEAK = 1e-30


@dataclass(frozen=True)
class Quantize(RowOperation):
    """`dynamic_quantize` gives ui8, and one scale and zero point for all rows, as ONNX does.
    `block_quantize` gives i8, and a scale for each row."""

    kinds = ("dynamic_quantize", "block_quantize")
    example = "dynamic_quantize_128x384_f32, or block_quantize_2304x32_f32 for a scale in each row"
    default_suite = "quantized"

    @property
    def reduces_all_rows(self) -> bool:
        return self.kind == self.kinds[0]

    @property
    def outputs(self) -> list[Operand]:
        if self.reduces_all_rows:
            return [
                Operand("result", self.result_shape, "ui8"),
                Operand("scale", (), "f32"),
                Operand("zero", (), "ui8"),
            ]
        return [
            Operand("result", self.result_shape, "i8"),
            Operand("scales", self.result_shape[:1], "f32"),
        ]

    @property
    def epilogue(self) -> Epilogue:
        writer = EpilogueWriter((), "f32")
        do, number, further = writer.do, writer.number, list[int]()

        def extreme(op: str, value: int, limit: float) -> int:
            return do(op, do(REDUCE, value, attribute=op), number(limit))

        if self.reduces_all_rows:
            low, high = extreme("arith.minimumf", 0, 0), extreme("arith.maximumf", 0, LEAST_PEAK)
            scale = do("arith.divf", do("arith.subf", high, low), number(255))
            further = [
                scale,
                write_rounding(writer, do("arith.divf", do("arith.negf", low), scale), None, "ui8"),
            ]
            write_rounding(
                writer, do("arith.divf", 0, scale), writer.convert(further[1], "ui8", "f32"), "ui8"
            )
        else:
            further = [
                do(
                    "arith.divf",
                    extreme("arith.maximumf", do("math.absf", 0), LEAST_PEAK),
                    number(127),
                )
            ]
            steps = do("arith.mulf", 0, do("arith.divf", number(1), further[0]))
            writer.convert(do("math.roundeven", steps), "f32", "i8")
        return replace(writer.epilogue, further_results=tuple(further))

    @property
    def flops(self) -> int:
        return 5 * self.rows * self.length

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        (x,) = arrays
        if not self.reduces_all_rows:
            scales = np.maximum(abs(x).max(-1), LEAST_PEAK) / 127
            return [rounded(x / scales[:, None], 0, "i8"), scales]
        low = min(x.min(), 0)
        scale = np.asarray((max(x.max(), LEAST_PEAK) - low) / 255)
        zero = rounded(-low / scale, 0, "ui8")
        return [rounded(x / scale, zero, "ui8"), scale, zero]

    def cases(self) -> list[Case]:
        """A result may be off by one step."""
        (x,) = self.sample_arguments()
        return [replace(self.case_of("random inputs", [3 * x + 1]), steps=1)]

    def cases_in_range(self) -> list[Case]:
        return [case for sizes in self.edge_sizes(2) for case in self.at(sizes).cases()]
