"""Winners from the store."""

from collections.abc import Iterator, Sequence

from ..backends.registry import TargetFlags, conflicts
from ..core.errors import ProfilerError
from ..generators.filters import Filter
from ..results.store import Record, Store, StoredSetting
from ..results.tuned_json import TunedEntry
from ..results.winners import best_entry, exportable


def choose_setting(
    settings: Sequence[StoredSetting], flags: TargetFlags, cold: bool | None
) -> StoredSetting:
    """Pick the most recently used setting that agrees with the flags."""
    for setting in settings:
        if not conflicts(setting.target, flags) and cold in (None, setting.method.endswith("cold")):
            return setting
    known = "".join(f"\n  {setting.target}, {setting.method}" for setting in settings)
    if known:
        raise ProfilerError(f"the store has no results for that target. It has:{known}")
    raise ProfilerError(
        "the store has no results. Run `dispatch-profiler profile` or `tune` first."
    )


def selected_records(
    store: Store, setting: StoredSetting, selection: Filter
) -> Iterator[list[Record]]:
    """Yield the exportable records of each selected operation."""
    operations, has_matched = store.operations(setting.key), False
    for operation in operations:
        records = exportable(store.records(setting.key, operation))
        if records := [r for r in records if selection.accepts(r.measurement.dispatch)]:
            has_matched = True
            yield records
    if not has_matched:
        raise selection.nothing_matches([operation.name for operation in operations])


def stored_entries(store: Store, setting: StoredSetting, selection: Filter) -> list[TunedEntry]:
    groups = selected_records(store, setting, selection)
    entries = [each for records in groups if (each := best_entry(store, records))]
    if not entries:
        raise ProfilerError("the store has no timed dispatch that works. Run `profile` or `tune`.")
    return entries
