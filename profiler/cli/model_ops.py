"""A model's ops, as `annotate` and `tune-model` print them."""

from collections.abc import Sequence

from ..models.result import ModelOp
from .console import number, print_table


def print_ops(ops: Sequence[ModelOp], heading: str = "Reached code generation") -> None:
    is_timed = any(op.share is not None for op in ops)
    header = ["Operation", "Config", "Count", *["Share", "Default(ms)", "Tuned(ms)"] * is_timed]
    rows = []
    for op in (op for op in ops if op.applied and op.config):
        times = [
            number(op.share, ".1%"),
            number(op.default_ms, ".4f"),
            number(op.runtime_ms, ".4f"),
        ]
        rows.append(
            [op.name, op.config.label if op.config else "", str(op.count), *times * is_timed]
        )
    if rows:
        print(f"{heading}:")
        print_table(header, rows, left=2)
    if alone := [op for op in ops if not op.applied]:
        print("Left alone:")
    for op in alone:
        share = "" if op.share is None else f" ({op.share:.1%} of the time)"
        print(f"  {op.count} × {op.name}{share}: {op.reason}")
