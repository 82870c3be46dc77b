"""Winners in the formats that can hold only some configs: tuning specs and SHARK's options."""

import json
from collections.abc import Callable, Iterable, Sequence

from ..core.errors import ProfilerError
from ..core.program import Status
from ..emitters.spec import SpecRule, tuning_spec
from ..recipes.base import recipe_of
from ..recipes.config import DEFAULT_CONFIG, Dispatch
from ..recipes.shark import as_option
from ..results.store import Record
from ..results.winners import best_of

Groups = Iterable[Sequence[Record]]
"""Each group holds the records of one operation."""


def as_spec(groups: Groups) -> tuple[str, list[str]]:
    """Return a tuning spec, and notes on how much slower it is than each operation's winner."""

    def rule_of(dispatch: Dispatch) -> SpecRule | None:
        return recipe_of(dispatch.config).spec_rule(dispatch)

    chosen, notes = _best_that_fit(groups, lambda dispatch: bool(rule_of(dispatch)), "a spec")
    rules: dict[str, SpecRule] = {}
    for rule in filter(None, map(rule_of, chosen)):
        rules.setdefault(rule.name, rule)
    header = [
        "For iree-compile --iree-codegen-tuning-spec-path, without data tiling or O3.",
        "A spec cannot repack, split K or rewrite an op. `dispatch-profiler annotate` can.",
    ]
    return tuning_spec(list(rules.values()), [*header, *notes]), notes


def as_options(groups: Groups) -> tuple[str, list[str]]:
    chosen, notes = _best_that_fit(groups, lambda dispatch: bool(as_option(dispatch)), "options")
    return json.dumps({"options": list(map(as_option, chosen))}, indent=2) + "\n", notes


def _best_that_fit(
    groups: Groups, fits: Callable[[Dispatch], bool], what: str
) -> tuple[list[Dispatch], list[str]]:
    chosen, notes = [], []
    for records in groups:
        winner = best_of(records)
        own = best_of([record for record in records if fits(record.measurement.dispatch)])
        default = best_of([r for r in records if r.measurement.dispatch.config == DEFAULT_CONFIG])
        name = records[0].measurement.dispatch.operation.name
        if not winner or not own or own.measurement.status != Status.VERIFIED:
            notes.append(f"{name}: left out, since it has no verified config that {what} can hold")
            continue
        if default and (own.measurement.seconds or 0) > (default.measurement.seconds or 0):
            notes.append(
                f"{name}: left out, since IREE's default beats every config that {what} can hold"
            )
            continue
        chosen.append(own.measurement.dispatch)
        note = f"{name}: {own.measurement.dispatch.config.label}" + (
            " wins" if own is winner else ""
        )
        rivals = [] if own is winner else [("the winner", winner)]
        rivals += [("IREE's default", default)] if default and default is not winner else []
        for label, rival in rivals:
            ratio = (own.measurement.seconds or 0) / (rival.measurement.seconds or 1)
            note += f", {ratio:.2f}× the time of {label}"
        notes.append(note)
    if not chosen:
        raise ProfilerError(f"nothing can be exported as {what}:\n  " + "\n  ".join(notes[:10]))
    return chosen, notes
