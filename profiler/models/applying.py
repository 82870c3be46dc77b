"""Carrying a plan out, and reading in the compiler's output what became of it."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..backends.registry import backend_of
from ..core.program import Program
from ..core.target import Target
from .bindings import element_of, functions_of, ops_within
from .model import KEEP_F64, file_program, write_text
from .plan import Choice, Plan
from .result import ModelOp
from .rewrite import program_of, rewrite

HOIST = "--iree-opt-const-expr-hoisting"


@dataclass(frozen=True)
class Rewritten:
    program: Program
    choices: Sequence[Choice]
    evidence: Mapping[int, tuple[str, ...]]
    """By the index of a choice."""

    def outcomes(self, missing: Sequence[str]) -> list[ModelOp]:
        ops = []
        for index, choice in enumerate(self.choices):
            is_dropped = set(self.evidence.get(index, ())) & set(missing)
            reason = "its config did not reach code generation" if is_dropped else choice.reason
            ops.append(ModelOp(choice.name, 1, choice.config, not reason, reason))
        return [replace(op, count=count) for op, count in Counter(ops).items()]


def model_flags(module: Any, target: Target, flags: Sequence[str]) -> list[str]:
    """`flags`, with what a whole model needs besides."""
    ops = (op for function in functions_of(module).values() for op in ops_within(function))
    # Stray f64 scalars are best demoted, as IREE does by default, but not a model's data.
    has_f64 = any(
        element_of(value) == "f64" and getattr(value.type, "rank", 0)
        for op in ops
        if op.name.startswith(("hal.tensor.", "linalg.")) or op.name.endswith(".return")
        for value in (*op.operands, *op.results)
    )
    return [*backend_of(target).model_flags(flags), *[KEEP_F64] * has_f64]


def apply_plan(module: Any, plan: Plan, target: Target, path: Path) -> Rewritten:
    """Rewrite the module, and write it to `path`."""
    replacements = {
        index: (choice.reading, program_of(choice.reading, choice.config, target))
        for index, choice in enumerate(plan.choices)
        if choice.reading and choice.config and not choice.config.is_stock
    }
    flags = model_flags(module, target, plan.flags)
    if any(reading.operation.constant_weights for reading, _ in replacements.values()):
        flags.append(HOIST)
    rewrite(module, list(replacements.values()))
    module.operation.verify()
    write_text(module, path)
    evidence = {index: program.evidence for index, (_, program) in replacements.items()}
    texts = dict.fromkeys(text for each in evidence.values() for text in each)
    return Rewritten(file_program(path, flags, list(texts)), plan.choices, evidence)


def flag_file(flags: Sequence[str]) -> str:
    """For `iree-compile @FILE`."""
    return "".join(f"{shlex.quote(flag)}\n" for flag in flags)
