"""The results store: every measurement, in SQLite, committed as it is taken."""

import hashlib
import json
import time
import uuid
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from ..core.errors import summary_of
from ..core.program import Program, Status
from ..core.target import Target
from ..measure.measurement import Measurement, WorkloadResult
from ..operations.base import Operation
from ..recipes.config import Config, Dispatch
from .database import Database

Arguments = ParamSpec("Arguments")
Decoded = TypeVar("Decoded")


class Phase(StrEnum):
    SWEEP = "sweep"
    """`profile` timed it among all the operation's dispatches."""
    SEARCH = "search"
    """It was a trial of `tune`."""
    FINAL = "final"
    """It was timed in a fresh race of finalists."""
    WINNER = "winner"
    """It is the finalist that its run chose."""


@dataclass(frozen=True)
class Setting:
    """A setting is everything that times depend on. Different settings are never compared."""

    target: Target
    iree_version: str
    compiler_identity: str
    method: str

    @property
    def key(self) -> str:
        parts = [self.target.key, self.compiler_identity, self.method]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class StoredSetting:
    key: str
    target: Target
    iree_version: str
    method: str


@dataclass(frozen=True)
class Record:
    measurement: Measurement
    run: str
    phase: Phase
    program: str
    """This is the key of the program that was timed."""
    notes: dict[str, Any]
    taken: float = 0.0


@dataclass(frozen=True)
class Run:
    id: str
    setting: str


def as_exported(program: Program) -> Program:
    """Rename the program's function to `main`."""
    mlir = program.mlir.replace(f"@{program.function}", "@main")
    return Program(mlir, "main", program.flags, program.evidence)


def text_key(program: Program) -> str:
    exported = as_exported(program)
    return hashlib.sha256(json.dumps([exported.mlir, exported.flags]).encode()).hexdigest()[:32]


def _times(text: str) -> tuple[float, ...]:
    return tuple(map(float, json.loads(text)))


def _storable(text: str) -> str:
    """Escape the bytes of a file name that are not valid text."""
    return text.encode(errors="backslashreplace").decode()


def _decoding(method: Callable[Arguments, Decoded]) -> Callable[Arguments, Decoded]:
    """Report a row that cannot be decoded as damage, which SQLite itself does not notice."""

    @wraps(method)
    def checked(*arguments: Arguments.args, **named: Arguments.kwargs) -> Decoded:
        try:
            return method(*arguments, **named)
        except (zlib.error, ValueError, LookupError, TypeError, AttributeError) as error:
            raise cast(Store, arguments[0]).damaged(summary_of(error)) from None

    return checked


class Store(Database):
    def begin_run(
        self, setting: Setting, command: str, tags: Mapping[str, str] | None = None
    ) -> Run:
        run = Run(uuid.uuid4().hex, setting.key)
        target = json.dumps(setting.target.to_dict())
        with self._transaction():
            self._insert("settings", setting.key, target, setting.iree_version, setting.method)
            self._insert("runs", run.id, run.setting, command, time.time(), json.dumps(tags or {}))
        return run

    def add(
        self, run: Run, phase: Phase, measurement: Measurement, program: Program, **notes: object
    ) -> Record:
        key, dispatch = text_key(program), measurement.dispatch
        notes |= {
            "yardstick": measurement.drift,
            "compile_seconds": measurement.compile_seconds,
        }
        if measurement.is_transient:
            return Record(measurement, run.id, phase, key, notes)
        with self._transaction():
            # Kept so that an export is what was timed, whatever later releases would emit.
            if phase != Phase.SEARCH or measurement.status == Status.VERIFIED:
                mlir = zlib.compress(as_exported(program).mlir.encode())
                self._insert("programs", key, mlir, json.dumps(program.flags))
            self._insert(
                "measurements",
                *(uuid.uuid4().hex, run.id, run.setting, time.time(), phase.value),
                *(dispatch.operation.name, json.dumps(dispatch.config.to_dict()), key),
                *(measurement.status.value, measurement.reason, json.dumps(measurement.samples)),
                *(measurement.launches, measurement.speedup, json.dumps(notes)),
            )
        return Record(measurement, run.id, phase, key, notes)

    def add_workload(self, run: Run, result: WorkloadResult) -> None:
        with self._transaction():
            self._insert(
                "workloads",
                *(uuid.uuid4().hex, run.id, run.setting, time.time(), result.kind),
                *(_storable(result.name), result.status.value, _storable(result.reason)),
                *(json.dumps(result.samples), result.compile_seconds, result.flops),
                json.dumps(result.notes),
            )

    @_decoding
    def workloads(self, setting: str) -> list[WorkloadResult]:
        """List a setting's rows, the oldest first."""
        rows = self._query(
            "SELECT kind, name, status, reason, samples, compile_seconds, flops, notes "
            "FROM workloads WHERE setting = ? ORDER BY taken",
            setting,
        )
        return [
            WorkloadResult(
                kind,
                name,
                Status(status),
                reason,
                _times(samples),
                seconds,
                flops,
                json.loads(notes),
            )
            for kind, name, status, reason, samples, seconds, flops, notes in rows
        ]

    def label(
        self,
        revision: str,
        machine: str | None,
        setting: Setting,
        results: Sequence[WorkloadResult],
    ) -> None:
        with self._transaction():
            for each in results:
                self._insert(
                    "revisions",
                    *(uuid.uuid4().hex, revision, machine, setting.key, time.time()),
                    *(_storable(each.name), each.status.value),
                    *map(json.dumps, (each.samples, each.drift)),
                )

    def revisions(self) -> list[str]:
        """List the revisions, the latest first."""
        rows = self._query("SELECT revision FROM revisions GROUP BY 1 ORDER BY max(taken) DESC")
        return [revision for (revision,) in rows]

    @_decoding
    def labelled(self, revision: str) -> list[tuple[str | None, Target, WorkloadResult]]:
        """List a revision's results, each with its machine's name and target, the oldest first."""
        rows = self._query(
            "SELECT machine, target, name, status, samples, yardstick FROM revisions "
            "JOIN settings ON key = setting WHERE revision = ? ORDER BY taken",
            revision,
        )
        return [
            (
                machine,
                Target.from_dict(json.loads(target)),
                WorkloadResult("", name, Status(status), samples=_times(own), drift=_times(beside)),
            )
            for machine, target, name, status, own, beside in rows
        ]

    @_decoding
    def settings(self, *, with_workloads: bool = False) -> list[StoredSetting]:
        """List the settings that have measurements, the most recently used first."""
        uses = "SELECT setting, taken FROM measurements"
        if with_workloads:  # Not the ceilings, which a report measures for itself.
            uses += " UNION ALL SELECT setting, taken FROM workloads WHERE kind != 'ceiling'"
        rows = self._query(
            f"SELECT key, target, iree_version, method FROM settings JOIN ({uses}) "
            "ON key = setting GROUP BY key ORDER BY max(taken) DESC"
        )
        return [
            StoredSetting(key, Target.from_dict(json.loads(t)), *rest) for key, t, *rest in rows
        ]

    @_decoding
    def operations(self, setting: str) -> list[Operation]:
        rows = self._query(
            "SELECT operation FROM measurements WHERE setting = ? GROUP BY operation "
            "ORDER BY min(taken)",
            setting,
        )
        return [Operation.parse(name) for (name,) in rows]

    def records(self, setting: str, operation: Operation) -> list[Record]:
        """List a setting's rows, the oldest first."""
        return self._records("operation = ?", setting, operation.name)

    def winners(self, setting: str) -> list[Record]:
        return self._records("phase = ?", setting, Phase.WINNER.value)

    @_decoding
    def program(self, key: str) -> Program | None:
        for mlir, flags in self._query("SELECT mlir, flags FROM programs WHERE key = ?", key):
            return Program(zlib.decompress(mlir).decode(), "main", tuple(json.loads(flags)))
        return None

    @_decoding
    def search(self, key: str) -> tuple[float, dict[str, Any] | None]:
        """Return the seconds that a search has used, and its result if it finished."""
        for spent, result in self._query("SELECT spent, result FROM searches WHERE key = ?", key):
            return spent, json.loads(result)
        return 0.0, None

    @_decoding
    def tags_of_runs(self) -> dict[str, dict[str, str]]:
        return {run: json.loads(tags) for run, tags in self._query("SELECT id, tags FROM runs")}

    def save_search(
        self, key: str, run: Run, operation: Operation, spent: float, result: dict[str, Any] | None
    ) -> None:
        row = (key, run.setting, operation.name, time.time(), spent, json.dumps(result))
        with self._transaction():
            self._database.execute("REPLACE INTO searches VALUES (?, ?, ?, ?, ?, ?)", row)

    @_decoding
    def _records(self, condition: str, setting: str, value: str) -> list[Record]:
        rows = self._query(
            "SELECT operation, config, status, reason, samples, launches, speedup, run, phase, "
            f"program, notes, taken FROM measurements WHERE setting = ? AND {condition} "
            "ORDER BY taken, rowid",
            setting,
            value,
        )
        return list(map(_record, rows))


def _record(row: Sequence[Any]) -> Record:
    name, config, status, reason, samples, launches, speedup, run, phase, key, notes, taken = row
    notes = json.loads(notes)
    measurement = Measurement(
        Dispatch(Operation.parse(name), Config.from_dict(json.loads(config))),
        Status(status),
        reason,
        _times(samples),
        launches,
        speedup,
        drift=tuple(notes["yardstick"]),  # The stored format's name for the drift probe.
        compile_seconds=notes["compile_seconds"],
    )
    return Record(measurement, run, Phase(phase), key, notes, taken)
