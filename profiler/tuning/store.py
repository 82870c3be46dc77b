"""The results store: every measurement, in SQLite, committed as it is taken."""

import hashlib
import json
import sqlite3
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from ..core.config import Config, Dispatch
from ..core.errors import ProfilerError
from ..core.files import describe_os_error, refuse_newer
from ..core.measurement import Measurement, Status, WorkloadResult
from ..core.operation import Operation
from ..core.program import Program
from ..core.target import Target

FORMAT_VERSION = 1
_APPLICATION_ID = 0x44505246  # "DPRF"

# Keys are hashes or UUIDs, so that stores from several machines merge without renumbering.
_SCHEMA = {
    "settings": "key TEXT PRIMARY KEY, target TEXT, iree_version TEXT, method TEXT",
    "runs": "id TEXT PRIMARY KEY, setting TEXT, command TEXT, started REAL, tags TEXT",
    "programs": "key TEXT PRIMARY KEY, mlir BLOB, flags TEXT",
    "measurements": """
        id TEXT PRIMARY KEY, run TEXT, setting TEXT, taken REAL, phase TEXT, operation TEXT,
        config TEXT, program TEXT, status TEXT, reason TEXT, samples TEXT, launches INTEGER,
        speedup REAL, notes TEXT""",
    "workloads": """
        id TEXT PRIMARY KEY, run TEXT, setting TEXT, taken REAL, kind TEXT, name TEXT, status TEXT,
        reason TEXT, samples TEXT, compile_seconds REAL, flops REAL, notes TEXT""",
    "searches": """
        key TEXT PRIMARY KEY, setting TEXT, operation TEXT, updated REAL, spent REAL,
        result TEXT""",
}


class Phase(StrEnum):
    SWEEP = "sweep"
    """Timed by `profile`, among all the operation's dispatches."""
    SEARCH = "search"
    """A trial of `tune`."""
    FINAL = "final"
    """Timed in a fresh race of finalists."""
    WINNER = "winner"
    """The finalist that its run chose."""


@dataclass(frozen=True)
class Setting:
    """What times depend on. Results of different settings are never compared."""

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
    """The key of what was timed."""
    notes: dict[str, Any]


@dataclass(frozen=True)
class Run:
    id: str
    setting: str


def as_exported(program: Program) -> Program:
    """The program with `main` as its function."""
    mlir = program.mlir.replace(f"@{program.function}", "@main")
    return Program(mlir, "main", program.flags, program.evidence)


def text_key(program: Program) -> str:
    exported = as_exported(program)
    return hashlib.sha256(json.dumps([exported.mlir, exported.flags]).encode()).hexdigest()[:32]


def _storable(text: str) -> str:
    """A file's name may hold bytes that are no text."""
    return text.encode(errors="backslashreplace").decode()


class Store:
    def __init__(self, path: Path, *, create: bool = True) -> None:
        self.path = path
        if not create and not path.is_file():
            raise ProfilerError(
                f"there are no results at {path}. Run `dispatch-profiler profile` or `tune` "
                "first, or pass --generated-dir."
            )
        with self._explained():
            if create:
                path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, timeout=60, isolation_level=None)
            try:
                self._check_format()
            except BaseException:
                self.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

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

    def settings(self) -> list[StoredSetting]:
        """Those that have measurements, the most recently used first."""
        rows = self._query(
            "SELECT key, target, iree_version, method FROM settings JOIN measurements "
            "ON key = setting GROUP BY key ORDER BY max(taken) DESC"
        )
        return [
            StoredSetting(key, Target.from_dict(json.loads(t)), *rest) for key, t, *rest in rows
        ]

    def operations(self, setting: str) -> list[Operation]:
        rows = self._query(
            "SELECT operation FROM measurements WHERE setting = ? GROUP BY operation "
            "ORDER BY min(taken)",
            setting,
        )
        return [Operation.parse(name) for (name,) in rows]

    def records(self, setting: str, operation: Operation) -> list[Record]:
        """The oldest first."""
        return self._records("operation = ?", setting, operation.name)

    def winners(self, setting: str) -> list[Record]:
        return self._records("phase = ?", setting, Phase.WINNER.value)

    def program(self, key: str) -> Program | None:
        for mlir, flags in self._query("SELECT mlir, flags FROM programs WHERE key = ?", key):
            return Program(zlib.decompress(mlir).decode(), "main", tuple(json.loads(flags)))
        return None

    def search(self, key: str) -> tuple[float, dict[str, Any] | None]:
        """The seconds that a search has used, and its result if it finished."""
        for spent, result in self._query("SELECT spent, result FROM searches WHERE key = ?", key):
            return spent, json.loads(result)
        return 0.0, None

    def save_search(
        self, key: str, run: Run, operation: Operation, spent: float, result: dict[str, Any] | None
    ) -> None:
        row = (key, run.setting, operation.name, time.time(), spent, json.dumps(result))
        with self._transaction():
            self._database.execute("REPLACE INTO searches VALUES (?, ?, ?, ?, ?, ?)", row)

    def merge(self, other: "Store") -> int:
        """Add what `other` has and this store lacks. Returns the number of new measurements."""
        count = "SELECT count(*) FROM measurements"
        if other.path.samefile(self.path):
            return 0
        before: int = self._query(count)[0][0]
        with self._transaction():
            for table in _SCHEMA:
                with other._explained():
                    rows = other._database.execute(f"SELECT * FROM {table}")
                for row in rows:
                    if table == "searches":  # The later state of a search holds the earlier.
                        outdated = "DELETE FROM searches WHERE key = ? AND updated < ?"
                        self._database.execute(outdated, (row[0], row[3]))
                    self._insert(table, *row)
        return int(self._query(count)[0][0]) - before

    def _records(self, condition: str, setting: str, value: str) -> list[Record]:
        rows = self._query(
            "SELECT operation, config, status, reason, samples, launches, speedup, run, phase, "
            f"program, notes FROM measurements WHERE setting = ? AND {condition} "
            "ORDER BY taken, rowid",
            setting,
            value,
        )
        records = []
        for name, config, status, reason, samples, launches, ratio, run, phase, key, notes in rows:
            dispatch = Dispatch(Operation.parse(name), Config.from_dict(json.loads(config)))
            times = tuple(json.loads(samples))
            measurement = Measurement(dispatch, Status(status), reason, times, launches, ratio)
            records.append(Record(measurement, run, Phase(phase), key, json.loads(notes)))
        return records

    def _check_format(self) -> None:
        if not self._query("SELECT 1 FROM sqlite_master"):
            with self._transaction():
                for table, columns in _SCHEMA.items():
                    self._database.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
                for column in ("operation", "phase"):
                    self._database.execute(
                        f"CREATE INDEX IF NOT EXISTS by_{column} "
                        f"ON measurements (setting, {column})"
                    )
                self._database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                self._database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        if self._query("PRAGMA application_id") != [(_APPLICATION_ID,)]:
            raise ProfilerError(f"{self.path} is not a dispatch-profiler store. Move it away.")
        refuse_newer(str(self.path), self._query("PRAGMA user_version")[0][0], FORMAT_VERSION)

    def _insert(self, table: str, *row: object) -> None:
        marks = ", ".join("?" * len(row))
        self._database.execute(f"INSERT OR IGNORE INTO {table} VALUES ({marks})", row)

    def _query(self, sql: str, *parameters: object) -> list[Any]:
        with self._explained():
            return self._database.execute(sql, parameters).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._explained(), self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ProfilerError(f"cannot open the store: {describe_os_error(error)}") from error
        except sqlite3.OperationalError as error:
            raise ProfilerError(
                f"cannot use the store {self.path}: {error}. Check the disk's free space and the "
                "folder's permissions, then run it again; earlier results are kept."
            ) from error
        except sqlite3.DatabaseError as error:
            raise ProfilerError(
                f"{self.path} is damaged, or is not a store ({error}). Move it away to start anew."
            ) from error
