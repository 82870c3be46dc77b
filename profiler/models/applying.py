"""Carrying a plan out, and reading in the compiler's output what became of it."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..backends.registry import backend_of
from ..core.program import Program, with_flags
from ..core.target import Target
from ..recipes.programs import KEEP_F64
from .bindings import element_of, ops_of_functions
from .model import file_program, write_text
from .plan import Plan
from .result import ModelOp
from .rewrite import Replacement, replacement_of, rewrite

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
    return [KEEP_F64] if has_f64 else []


def apply_plan(module: Any, plan: Plan, target: Target, path: Path) -> Rewritten:
    """Rewrite the module, and write it to `path`."""
    flags, ops = model_flags(module, target, plan.flags), []
    replacements: list[Replacement] = []

    for choice in plan.choices:
        evidence: tuple[str, ...] = ()
        if choice.match and choice.config and not choice.config.is_stock:
            replacements.append(replacement_of(choice.match, choice.config, target))
            evidence = replacements[-1].program.evidence
            if any(each.is_constant for each in choice.match.operation.inputs):
                flags.append(HOIST)
        ops.append(
            (ModelOp(choice.name, 1, choice.config, not choice.reason, choice.reason), evidence)
        )
    rewrite(module, replacements)
    module.operation.verify()
    write_text(module, path)
    texts = dict.fromkeys(text for _, evidence in ops for text in evidence)
    return Rewritten(file_program(path, with_flags((), flags), list(texts)), ops)


def flag_file(flags: Sequence[str]) -> str:
    """For `iree-compile @FILE`."""
    return "".join(f"{shlex.quote(flag)}\n" for flag in flags)
