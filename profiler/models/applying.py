"""Carrying a plan out, and reading in the compiler's output what became of it."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..backends.registry import backend_of
from ..core.config import Config
from ..core.program import Program
from ..core.target import Target
from .bindings import element_of, ops_of_functions
from .model import KEEP_F64, file_program, write_text
from .plan import Plan
from .result import ModelOp
from .rewrite import Replacement, replacement_of, rewrite
from .row_ops import row_replacements

HOIST = "--iree-opt-const-expr-hoisting"


@dataclass(frozen=True)
class Rewritten:
    program: Program
    ops: Sequence[tuple[ModelOp, tuple[str, ...]]]
    """Each with its evidence."""

    def outcomes(self, missing: Sequence[str]) -> list[ModelOp]:
        dropped = "its config did not reach code generation"
        ops = (
            replace(op, applied=False, reason=dropped) if set(evidence) & set(missing) else op
            for op, evidence in self.ops
        )
        return [replace(op, count=count) for op, count in Counter(ops).items()]


def model_flags(module: Any, target: Target, flags: Sequence[str]) -> list[str]:
    """`flags`, with what a whole model needs besides."""
    return [*backend_of(target).model_flags(flags), *f64_flags(module)]


def f64_flags(module: Any) -> list[str]:
    ops = ops_of_functions(module)
    # Stray f64 scalars are best demoted, as IREE does by default, but not a model's data.
    has_f64 = any(
        element_of(value) == "f64" and getattr(value.type, "rank", 0)
        for op in ops
        if op.name.startswith(("hal.tensor.", "linalg.")) or op.name.endswith(".return")
        for value in (*op.operands, *op.results)
    )
    return [KEEP_F64] * has_f64


def with_flags(flags: Sequence[str], others: Sequence[str]) -> tuple[str, ...]:
    """The compiler refuses a flag that is given twice, so the last one stands."""
    return tuple({flag.partition("=")[0]: flag for flag in (*flags, *others)}.values())


def apply_plan(
    module: Any, plan: Plan, target: Target, path: Path, *, with_row_kernels: bool = False
) -> Rewritten:
    """Rewrite the module, and write it to `path`."""
    flags, ops = model_flags(module, target, plan.flags), []
    replacements: list[Replacement] = []
    opaque = set()
    for choice in plan.choices:
        evidence: tuple[str, ...] = ()
        if choice.reading and choice.config and not choice.config.is_stock:
            replacements.append(replacement_of(choice.reading, choice.config, target))
            evidence = replacements[-1].program.evidence
            flags += [HOIST] * choice.reading.operation.constant_weights
            opaque |= {choice.reading.fusion.result} if choice.config.recipe == "blocked" else set()
        ops.append(
            (ModelOp(choice.name, 1, choice.config, not choice.reason, choice.reason), evidence)
        )
    if with_row_kernels and target.backend == "cpu":
        for each in list(row_replacements(module, opaque, target)):
            replacements.append(each)
            ops.append(
                (ModelOp(each.program.function, 1, Config("rows"), True), each.program.evidence)
            )
    rewrite(module, replacements)
    module.operation.verify()
    write_text(module, path)
    texts = dict.fromkeys(text for _, evidence in ops for text in evidence)
    return Rewritten(file_program(path, with_flags((), flags), list(texts)), ops)


def flag_file(flags: Sequence[str]) -> str:
    """For `iree-compile @FILE`."""
    return "".join(f"{shlex.quote(flag)}\n" for flag in flags)
