"""What `tune-model` prints: one screen with the verdict first, and the details on request."""

import shlex
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..core.errors import counted
from ..core.files import as_argument
from ..models.result import NOTHING_RUN
from .console import inconclusive, overrun, print_lines, table_lines
from .model_ops import print_ops, print_profile

if TYPE_CHECKING:
    from ..models.result import ModelPrecision, ModelResult

_WIDTH, _HEIGHT, _LABEL_WIDTH = 80, 25, 9
_COSTLIEST, _MOST_SIZES, _MOST_LINES_A_REMARK = 5, 4, 3


def print_summary(result: "ModelResult") -> None:
    """Remarks get the lines that the fixed parts leave, the most important first."""
    head = [
        *_wrapped("", _verdict(result)),
        *_timings(result),
        *_narrowed(result),
        *_checks(result),
    ]
    costliest, tail = _costliest(result), _next_steps(result)
    room = _HEIGHT - len(head) - len(costliest) - len(tail)
    remarks = _fitted([*_warnings(result), *_left_to_iree(result)], room)
    print("\n".join([*head, *costliest, *remarks, *tail]))


def print_details(result: "ModelResult") -> None:
    print()
    print_ops(result.ops, "Applied" if result.beats_stock else "Tried, in a build that did not win")
    if result.profile:
        print_profile(result.profile)
    if result.precision:
        print("\n".join(_parts(result.precision)))
    lines = [f"{label:12}{text}" for label, text in _warnings(result)]
    lines += [f"checked on  {label}" for label in (result.checks.samples if result.checks else ())]
    for name, ms in result.builds_ms.items():
        lines.append(f"build       {name}: {ms:.4f} ms")
        sizes = result.sizes_ms.get(name, {})
        lines += [f"            {own:.4f} ms at {label}" for label, own in sizes.items()]
    if result.speedup_vs_default:
        lines.append(f"vs default  {result.speedup_vs_default}")
    if result.beats_stock and result.speedup_vs_stock:
        lines.append(f"vs stock    {result.speedup_vs_stock}, against {result.best_stock}")
    print_lines(lines)


def _parts(precision: "ModelPrecision") -> list[str]:
    rows = [
        [
            part.nodes[0] if part.nodes else "-",
            part.name,
            part.precision,
            *("-" if each is None else f"{each:.3g}" for each in (part.saved_ms, part.error)),
        ]
        for part in precision.parts
    ]
    return (
        table_lines(["Node", "Part", "Precision", "Saved(ms)", "Error alone"], rows) if rows else []
    )


def _verdict(result: "ModelResult") -> str:
    if not result.checks:
        return "Built. Nothing was run, so the build is neither verified nor timed."
    target, gain, baseline = result.target, result.speedup_vs_baseline, result.baseline
    place = f"on {counted(target.threads, 'thread') if target.backend == 'cpu' else target}"
    if not gain:
        return f"{_milliseconds(result.runtime_ms)} ms {place}, with nothing to race it against."
    if gain.is_tie:
        return f"No clear difference from {baseline} {place}: {gain} its speed."
    return f"{'Faster' if gain.is_faster else 'Slower'} than {baseline} {place}: {gain} its speed."


def _milliseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.{2 if value >= 1 else 4}f}"


def _timings(result: "ModelResult") -> list[str]:
    rows = [
        [
            each.sizes or "-",
            _milliseconds(each.runtime_ms),
            _milliseconds(each.baseline_ms),
            f"{each.speedup.ratio:.2f}×" if each.speedup else "-",
        ]
        for each in result.timings[:_MOST_SIZES]
    ]
    header = ["Sizes", "Ours(ms)", f"{result.baseline}(ms)", "Speed-up"]
    room = _WIDTH - 2 - sum(2 + len(title) for title in header[1:])
    rows = [[_shortened(sizes, room), *times] for sizes, *times in rows]
    return [f"  {line}" for line in table_lines(header, rows)] if rows else []


def _narrowed(result: "ModelResult") -> list[str]:
    if not result.precision or not (parts := result.precision.narrowed):
        return []
    texts = []
    for name, count in Counter(part.precision for part in parts).most_common():
        times = [p.saved_ms for p in parts if p.precision == name and p.saved_ms is not None]
        saved = f" (saves {sum(times):.3g} ms)" if times else ""
        texts.append(f"{count} in {name}{saved}")
    gain = result.precision.speedup_vs_exact
    text = f"Of {counted(len(result.precision.parts), 'part')}, {', '.join(texts)}"
    return _wrapped("Narrow", text + (f": {gain.ratio:.2f}× the exact speed" if gain else ""))


def _loss(precision: "ModelPrecision", largest: str) -> str:
    if precision.error is None:
        return f"{largest}, on inputs that may be unlike yours. Give real ones with --inputs"
    measure = "by your metric" if precision.is_metric else "relative L2"
    bound = "" if precision.max_error is None else f", within {precision.max_error:g}"
    unseen = "held-out sample" if precision.choosing_samples else "sample"
    return (
        f"{precision.error:.3g} {measure}{bound}, over {counted(precision.judging_samples, unseen)}"
    )


def _checks(result: "ModelResult") -> list[str]:
    if not (checks := result.checks):
        return []
    whole = f"the whole model on {counted(len(checks.samples), 'sample')}"
    if any(each.sizes for each in result.timings):
        whole += ", with both ends of each range"
    parts = f"{counted(checks.replacements, 'replaced op')}, one by one; "
    error = f"{checks.error:.1e} of the largest output" if checks.error else "none"
    if checks.cuts:
        whole += f", cut at {counted(len(checks.cuts), 'value')} where rounding errors leap"
    lines = _wrapped("Error", f"{error}; outputs match {checks.reference}")
    if result.precision and result.precision.narrowed:
        lines = _wrapped("Error", _loss(result.precision, error))
    return [
        *lines,
        *_wrapped("Checked", parts + whole if checks.replacements else whole),
    ]


def _costliest(result: "ModelResult") -> list[str]:
    if not result.profile:
        ops = [op for op in result.ops if op.applied]
        rows = [(f"{op.count:5} × ", op.name) for op in ops[:_COSTLIEST]]
        title = f"Replaced {counted(sum(op.count for op in ops), 'op')}"
        title += ", among them:" if ops[_COSTLIEST:] else ":"
    else:
        shares, counts = defaultdict[str, float](float), defaultdict[str, int](int)
        for row in result.profile.dispatches[:-1]:
            shares[row.operation or row.name] += row.share
            counts[row.operation or row.name] += row.count
        names = sorted(shares, key=lambda name: -shares[name])[:_COSTLIEST]
        rows = [(f"{shares[name]:5.0%} {counts[name]:3} × ", name) for name in names]
        sizes = ", ".join(f"{name}={size}" for name, size in result.profile.sizes.items())
        title = _shortened(f"Costliest parts at {sizes}:" if sizes else "Costliest parts:", _WIDTH)
    # `show` takes a name with a * in it.
    lines = [start + _shortened(name, _WIDTH - len(start), "*") for start, name in rows]
    return [title, *lines] if lines else []


def _warnings(result: "ModelResult") -> list[tuple[str, str]]:
    remarks = [
        ("Failed", f"The {name} build is left out: {why}") for name, why in result.problems.items()
    ]
    if result.checks and not result.beats_stock:
        remarks.append(("Winner", f"IREE's stock mode {result.winner}: no tuned build beat it"))
    remarks += [("Note", text) for text in result.notes if text != NOTHING_RUN]
    if result.checks:
        for name, why in result.checks.unchecked.items():
            remarks.append(("Note", f"checked only in the whole model, since {why}: {name}"))
    if not result.is_conclusive:
        remarks.append(("Note", inconclusive(result.tuned_vs_stock)))
    return remarks


def _left_to_iree(result: "ModelResult") -> list[tuple[str, str]]:
    remarks = []
    for op in result.ops:
        if not op.applied:
            share = "" if op.share is None else f" ({op.share:.0%})"
            remarks.append(("To IREE", f"{op.count} × {op.name}{share}: {op.reason}"))
    rows = result.profile.dispatches[:-1] if result.profile else ()
    if others := [row for row in rows if not row.operation]:
        count, part = sum(row.count for row in others), sum(row.share for row in others)
        text = (
            f"{counted(count, 'dispatch')} ({part:.0%} of the time) that no kernel of ours covers"
        )
        remarks.append(("To IREE", text))
    return remarks


def _next_steps(result: "ModelResult") -> list[str]:
    folder = shlex.quote(as_argument(result.output_dir or ""))
    late = overrun(result.seconds, result.budget) if result.budget else ""
    # A command stays on one line, so that it can be pasted.
    return [
        *_wrapped("Wrote", f"{result.output_dir} in {result.seconds:.1f} s{late}"),
        *_wrapped("Try", result.hint),
        f"{'Next':{_LABEL_WIDTH}}dispatch-profiler profile-model {folder}",
    ]


def _fitted(remarks: Sequence[tuple[str, str]], room: int) -> list[str]:
    blocks = [_wrapped(label, text) for label, text in remarks]
    shown = len(blocks)
    if sum(map(len, blocks)) > room:
        while shown and sum(map(len, blocks[:shown])) >= room:
            shown -= 1
        blocks[shown:] = [_wrapped("More", f"--verbose has {len(blocks) - shown} more remarks")]
    return [line for block in blocks for line in block]


def _wrapped(label: str, text: str) -> list[str]:
    indent = _LABEL_WIDTH if label else 0
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=label.ljust(indent),
        subsequent_indent=" " * indent,
        max_lines=_MOST_LINES_A_REMARK,
        placeholder=" …",
        break_on_hyphens=False,
    )


def _shortened(text: str, width: int, mark: str = "…") -> str:
    end = width // 3
    return text if len(text) <= width else text[: width - end - 1] + mark + text[-end:]
