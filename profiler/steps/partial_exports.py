"""Winners in the formats that can hold only some configs: tuning specs and SHARK's options."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ..core.config import DEFAULT_CONFIG, Dispatch
from ..core.errors import ProfilerError
from ..core.gpu_tiles import SUBGROUP, inner_tile
from ..core.measurement import Status
from ..emitters.spec import attribute_of, tuning_spec
from ..tuning.export import best_of
from ..tuning.store import Record

Groups = Iterable[Sequence[Record]]
"""The records of each operation."""


def as_spec(groups: Groups) -> tuple[str, list[str]]:
    """The text, and what it gives up for each operation."""
    chosen, notes = _best_that_fit(groups, lambda dispatch: bool(attribute_of(dispatch)), "a spec")
    by_shape = {each.operation.plain(): each for each in reversed(chosen)}
    header = [
        "For iree-compile --iree-codegen-tuning-spec-path, without data tiling or O3.",
        "A spec cannot repack, split K or rewrite an op. `dispatch-profiler annotate` can.",
    ]
    dispatches = [replace(each, operation=shape) for shape, each in reversed(by_shape.items())]
    return tuning_spec(dispatches, [*header, *notes]), notes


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
        chosen.append(own.measurement.dispatch)
        note = f"{name}: {own.measurement.dispatch.config.label}" + " wins" * (own is winner)
        rivals = [] if own is winner else [("the winner", winner)]
        rivals += [("IREE's default", default)] if default and default is not winner else []
        for label, rival in rivals:
            ratio = (own.measurement.seconds or 0) / (rival.measurement.seconds or 1)
            note += f", {ratio:.2f}× the time of {label}"
        notes.append(note)
    if not chosen:
        raise ProfilerError(f"nothing can be exported as {what}:\n  " + "\n  ".join(notes[:10]))
    return chosen, notes


def as_option(dispatch: Dispatch) -> dict[str, Any] | None:
    """None for a config that the format cannot express."""
    operation, config = dispatch.operation, dispatch.config
    batch = [1] * operation.batched
    if config.recipe == "tiled":
        fields = {
            "pipeline": "CPUDoubleTilingExpert",
            "work_group_tile_sizes": [*batch, config["mc"], config["nc"], 0],
            "l1_tile_sizes": [*batch, config["mr"], config["nr"], 0],
            "vector_tile_sizes": [0] * (2 + operation.batched) + [config["kr"]],
        }
    elif config.word("promote") and config.word("pipeline") in ("", "tile_and_fuse"):
        (rows, columns), uses_mma = inner_tile(config), config.recipe == "mma"
        across = config["wn"] // columns * (SUBGROUP if uses_mma else 1)
        fields = {
            "pipeline": "GPU_TENSORCORE" if uses_mma else "GPU",
            "work_group_tile_sizes": [*batch, config["wm"], config["wn"], config["kr"]],
            "work_group_sizes": [across, config["wm"] // rows, 1],
        }
    else:
        return None
    split = {"split_k": config.slices} if config.slices > 1 else {}
    return {"operation": operation.name, **fields, **split}
