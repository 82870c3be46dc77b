"""The store's SQLite file: its tables, its version and its error messages."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Self

from ..core.errors import ProfilerError
from ..core.files import describe_os_error, refuse_newer

MIGRATIONS: list[Callable[[sqlite3.Connection], None]] = []
"""Each migration takes a store from one version to the next, starting from version 1."""
_APPLICATION_ID = 0x44505246  # "DPRF"

# Keys are hashes or UUIDs, so that stores from several machines merge without renumbering.
_VERSION_1 = {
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
    "revisions": """
        id TEXT PRIMARY KEY, revision TEXT, machine TEXT, setting TEXT, taken REAL, name TEXT,
        status TEXT, samples TEXT, yardstick TEXT""",
    "searches": """
        key TEXT PRIMARY KEY, setting TEXT, operation TEXT, updated REAL, spent REAL,
        result TEXT""",
}


class Database:
    def __init__(self, path: Path, *, create: bool = True, read_only: bool = False) -> None:
        """An older store is migrated: in place, or with `read_only` in a copy in memory."""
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
                self._migrate(in_memory=read_only)
            except BaseException:
                self.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    def merge(self, other: "Database") -> int:
        """Add what `other` has and this store lacks. Returns the number of new measurements."""
        count = "SELECT count(*) FROM measurements"
        if other.path.samefile(self.path):
            return 0
        before: int = self._query(count)[0][0]
        with self._transaction():
            for (table,) in self._query("SELECT name FROM sqlite_master WHERE type = 'table'"):
                with other._explained():
                    rows = other._database.execute(f"SELECT * FROM {table}")
                for row in rows:
                    if table == "searches":  # The later state of a search holds the earlier.
                        outdated = "DELETE FROM searches WHERE key = ? AND updated < ?"
                        self._database.execute(outdated, (row[0], row[3]))
                    self._insert(table, *row)
        return int(self._query(count)[0][0]) - before

    def _check_format(self) -> None:
        if not self._query("SELECT 1 FROM sqlite_master"):
            with self._transaction():
                for table, columns in _VERSION_1.items():
                    self._database.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
                for column in ("operation", "phase"):
                    self._database.execute(
                        f"CREATE INDEX IF NOT EXISTS by_{column} "
                        f"ON measurements (setting, {column})"
                    )
                self._database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                self._database.execute("PRAGMA user_version = 1")
        if self._query("PRAGMA application_id") != [(_APPLICATION_ID,)]:
            raise ProfilerError(f"{self.path} is not a dispatch-profiler store. Move it away.")
        refuse_newer(str(self.path), self.version, len(MIGRATIONS) + 1)

    @property
    def version(self) -> int:
        return int(self._query("PRAGMA user_version")[0][0])

    def _migrate(self, *, in_memory: bool) -> None:
        if self.version > len(MIGRATIONS):
            return
        if in_memory:
            with closing(self._database) as file:
                self._database = sqlite3.connect(":memory:", isolation_level=None)
                file.backup(self._database)
        with self._transaction():  # All or nothing, and another process may have done it by now.
            for migration in MIGRATIONS[max(self.version, 1) - 1 :]:
                migration(self._database)
            self._database.execute(f"PRAGMA user_version = {len(MIGRATIONS) + 1}")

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
            raise self.damaged(error) from error

    def damaged(self, cause: object) -> ProfilerError:
        return ProfilerError(
            f"{self.path} is damaged, or is not a store ({cause}). Move it away to start anew."
        )
