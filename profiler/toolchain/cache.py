"""A cache of compiled modules and of each program's outcome, keyed by content."""

import hashlib
import json
import os
import re
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..core.errors import ProfilerError, quoted
from ..core.files import digest_of, write_atomically
from ..core.program import Program, Status
from ..core.target import Target

_FORMAT_VERSION = 1
CAP_VARIABLE = "DISPATCH_PROFILER_CACHE_GIB"
_DEFAULT_CAP_GIB = 4
_OURS = re.compile(r"[0-9a-f]{32}\.(vmfb|json|kernel\.json)|\.[0-9a-f]{32}\.tmp")
_TRIM_EVERY_SECONDS = 60
# A running command may still use a module that it compiled this recently.
_IN_USE_SECONDS = 3600


def size_cap() -> int:
    text = os.getenv(CAP_VARIABLE) or str(_DEFAULT_CAP_GIB)
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        raise ProfilerError(f"{CAP_VARIABLE} must be a number, such as 4, not {quoted(text)}.")
    return int(float(text) * 2**30)


@dataclass(frozen=True)
class Build:
    """A build says where a program is in a compiled module, or why it failed to compile."""

    function: str
    module: str = ""
    """This names a file in the cache. Programs that were compiled together share it."""
    failure: Status | None = None
    reason: str = ""
    alone: bool = False
    fingerprint: str = ""
    """Programs with the same machine code share a fingerprint. It is empty if that is not known."""
    facts: dict[str, int] = field(default_factory=dict)
    """The backend read these figures from the machine code."""
    missing: list[str] = field(default_factory=list)
    """A whole model lacks this evidence. It has many configs, so it has not failed for that."""
    dispatches: dict[str, list[str]] = field(default_factory=dict)
    """Each dispatch of a whole model has its config's label and the names in its locations."""
    seconds: float = 0
    """The compiler's time is divided among the programs that were compiled together."""
    time_limit: float = 0
    """If the compiler timed out, this was its limit. A longer one is worth another try."""
    is_transient: bool = False
    """If the machine may be to blame for the failure, it is neither cached nor stored."""


def program_key(program: Program, target: Target, compiler_identity: str) -> str:
    parts = [_FORMAT_VERSION, program.mlir, program.flags, target.key, compiler_identity]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder, self._trimmed = folder, 0.0
        self._intact: set[tuple[str, int]] = set()

    def path(self, build: Build) -> Path:
        return self.folder / build.module

    def get(self, key: str) -> Build | None:
        """Look a build up. A damaged entry counts as a miss."""
        try:
            record = json.loads((self.folder / f"{key}.json").read_bytes())
            failure = record.pop("failure")
            record.pop("module_bytes", None)
            # A failure that was recorded without saying so may have been the machine's.
            record.setdefault("is_transient", bool(failure))
            build = Build(**record, failure=Status(failure) if failure else None)
            if not build.failure and not self._is_intact(self.path(build)):
                return None
            with suppress(OSError):  # So that trimming takes it for recently used.
                os.utime(self.folder / f"{key}.json")
            return build
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return None

    def put(self, key: str, build: Build) -> None:
        write_atomically(self.folder / f"{key}.json", json.dumps(asdict(build)))

    def _is_intact(self, module: Path) -> bool:
        """Check a module against the digest in its name, unless it was checked and is unchanged."""
        if (module.name, module.stat().st_ctime_ns) not in self._intact:
            if digest_of(module)[:32] != module.stem:
                return False
            with suppress(OSError):
                os.utime(module)
            self._intact.add((module.name, module.stat().st_ctime_ns))
        return True

    def add_module(self, file: Path) -> str:
        name = digest_of(file)[:32] + ".vmfb"
        write_atomically(self.folder / name, file)
        return name

    def files(self) -> list[tuple[float, int, Path]]:
        """List each file's last use, size and path, the oldest first."""
        found = []
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if _OURS.fullmatch(entry.name):
                        found.append(
                            (entry.stat().st_mtime, entry.stat().st_size, Path(entry.path))
                        )
        return sorted(found)

    def trim(self) -> None:
        """Now and then, delete the least recently used files that are past the cap."""
        limit, now = size_cap(), time.time()
        if now - self._trimmed < _TRIM_EVERY_SECONDS:
            return
        self._trimmed, files = now, self.files()
        excess = sum(size for _, size, _ in files) - limit
        for used, size, path in files:
            if excess <= 0 or now - used < _IN_USE_SECONDS:
                break
            path.unlink(missing_ok=True)
            excess -= size

    def builder(self) -> tuple[str, str] | None:
        """Return the version and identity of the last compiler used, for a machine without one."""
        try:
            version, identity = json.loads((self.folder / "compiler.json").read_bytes())
        except (OSError, ValueError, TypeError):
            return None
        return str(version), str(identity)

    def set_builder(self, version: str, identity: str) -> None:
        if self.builder() != (version, identity):
            write_atomically(self.folder / "compiler.json", json.dumps([version, identity]))
