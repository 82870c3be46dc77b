"""A model's ops and its profile, as the commands print them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..models.result import ModelOp
from .console import number, print_lines, print_table, table_lines

if TYPE_CHECKING:
    from ..models.result import ModelProfile


def print_ops(ops: Sequence[ModelOp], heading: str = "Reached code generation") -> None:
    if applied := [(op, op.config) for op in ops if op.applied and op.config]:
        print(f"{heading}:")
    for op, config in applied:
        print(f"{op.count:4} × {op.name}\n       {config.label}")
        if op.share is not None:
            times = (number(ms, ".4f") for ms in (op.runtime_ms, op.default_ms))
            print(
                f"       {op.share:.1%} of the time; alone {next(times)} ms, IREE's default "
                f"{next(times)} ms"
            )
        if op.origin:
            print_lines([f"       ({op.origin})"])
    if alone := [op for op in ops if not op.applied]:
        print("Left alone:")
    for op in alone:
        share = "" if op.share is None else f" ({op.share:.1%} of the time)"
        print_lines([f"{op.count:4} × {op.name}{share}: {op.reason}"])


def print_profile(profile: "ModelProfile") -> None:
    """Names are long, so each has a line of its own above its figures."""
    header = ["Share", "Time(ms)", "Count", "GFLOP/s", "GB/s", "Of ceiling", "Groups", "Parallel"]
    figures = [
        [
            f"{row.share:.1%}",
            f"{row.total_ms:.4f}",
            str(row.count),
            number(row.gflops, ".1f"),
            number(row.gigabytes_a_second, ".1f"),
            number(row.ceiling_share, ".0%"),
            number(row.workgroups, "d"),
            number(row.parallel_efficiency, ".0%"),
        ]
        for row in profile.dispatches
    ]
    titles, *lines = table_lines(header, figures, left=0)
    print(f"  {titles}")
    for row, line in zip(profile.dispatches, lines, strict=True):
        print(f"{row.operation or row.name}\n  {line}")
        node = row.nodes[0] if row.nodes else ""
        details = [row.config.label] if row.config else []
        details += [f"…{node[-25:]}" if len(node) > 26 else node] if node else []
        if details:
            print(f"  {'  '.join(details)}")
    sizes = "".join(f", {name}={size}" for name, size in profile.sizes.items())
    print_lines(
        [
            f"In all {profile.runtime_ms:.4f} ms{sizes}; {profile.named_share:.0%} in named "
            f"operations"
        ]
    )
    if bounds := profile.modelled_speedups:
        gains = ", ".join(f"{gain:.1f}× on {threads}" for threads, gain in bounds.items())
        print_lines([f"Modelled bound over one thread: {gains} threads"])
    for remark in profile.notes:
        print(f"Note: {remark}.")
    print()


def print_before_and_after(before: "ModelProfile", after: "ModelProfile") -> None:
    """Compare two profiles by kind, since tuning moves the boundaries between dispatches."""
    from ..operations.base import Operation

    kinds: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for side, profile in enumerate((before, after)):
        for row in profile.dispatches:
            kinds[Operation.parse(row.operation).kind if row.operation else "other"][side] += (
                row.total_ms
            )
    rows = [
        *sorted(kinds.items(), key=lambda item: -item[1][0]),
        ("all", [before.runtime_ms, after.runtime_ms]),
    ]
    cells = [
        [kind, f"{old:.4f}", f"{new:.4f}", number(old / new if old and new else None, ".2f", "×")]
        for kind, (old, new) in rows
    ]
    print_table(["Kind", "Before(ms)", "After(ms)", "Speed-up"], cells)
