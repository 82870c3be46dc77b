"""A model's ops and its profile, as the commands print them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..models.result import ModelOp
from .console import number, print_lines, print_table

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


def print_profile(profile: "ModelProfile", most: int | None = None) -> None:
    """Names are long, so each has a line of its own above its figures."""
    rows = profile.dispatches[:most]
    print(
        f"{'Share':>6} {'Time(ms)':>9} {'Count':>6} {'GFLOP/s':>8} {'GB/s':>7} {'Of ceiling':>10}"
    )
    for row in rows:
        rates = (
            number(row.gflops, ".1f"),
            number(row.gigabytes_a_second, ".1f"),
            number(row.ceiling_share, ".0%"),
        )
        print(row.operation or row.name)
        node = row.nodes[0] if row.nodes else ""
        nodes = f"  …{node[-25:]}" if len(node) > 26 else f"  {node}".rstrip()
        print(
            f"{row.share:6.1%} {row.total_ms:9.4f} {row.count:6} {rates[0]:>8} "
            f"{rates[1]:>7} {rates[2]:>10}{nodes}"
        )
        if row.config and not most:
            print(f"       {row.config.label}")
    if others := profile.dispatches[len(rows) :]:
        print(f"{len(others)} more")
        print(f"{sum(r.share for r in others):6.1%} {sum(r.total_ms for r in others):9.4f}")
    sizes = "".join(f", {name}={size}" for name, size in profile.sizes.items())
    print_lines(
        [
            f"In all {profile.runtime_ms:.4f} ms{sizes}; {profile.named_share:.0%} in named "
            f"operations"
        ]
    )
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
