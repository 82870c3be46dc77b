"""Reading users' files, and writing ours so that a failure loses nothing."""

import fcntl
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

from ..runtime.files import describe_os_error as describe_os_error
from ..runtime.files import digest_of as digest_of
from ..runtime.files import read_text as read_text
from ..runtime.files import refuse_newer as refuse_newer
from .errors import ProfilerError

StrPath = str | os.PathLike[str]
_MANIFEST, _STORE = "serialized_file.pkl", "results.sqlite"
_TEMPORARY, _OWNER = "dispatch-profiler-", ".owner"
_SECONDS_TO_LOCK = 2


def write_atomically(path: Path, content: str | bytes | Path) -> None:
    """Write a file whole or not at all. If `content` is a path, that file is copied."""

    def write(place: Path) -> None:
        if isinstance(content, Path):
            with content.open("rb") as source, place.open("wb") as copy:
                shutil.copyfileobj(source, copy, 1 << 20)
        else:
            place.write_bytes(content.encode() if isinstance(content, str) else content)

    try:
        if path.exists() and not path.is_file():
            write(path)  # A pipe or a device must not be replaced.
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            write(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ProfilerError(f"cannot write {describe_os_error(error, path)}") from error


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse an output path before the work that would fill it is done."""
    if path.resolve().name in (_MANIFEST, _STORE, f"{_STORE}-journal"):
        raise ProfilerError(
            f"{path} is the place of a Manifest or a results store, which would be overwritten. "
            "Choose another output."
        )
    if path.is_file() and any(each.exists() and path.samefile(each) for each in inputs):
        raise ProfilerError(f"{path} is an input, and would be overwritten. Choose another output.")
    if path.is_dir():
        raise ProfilerError(f"cannot write {path}: it is a folder. Name a file.")
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if (nearest != path and not nearest.is_dir()) or not os.access(nearest, os.W_OK):
        raise ProfilerError(f"cannot write {path}: {nearest} is not writable. Choose another path.")


@contextmanager
def locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """Wait for other processes that hold the folder. Where locks don't work, go on without."""
    with ExitStack() as stack:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            gate, lock = (_open_to_lock(folder / name) for name in (".gate", ".lock"))
            stack.callback(os.close, gate)
            stack.callback(os.close, lock)
            # Whoever waits holds the gate, so a stream of sharers cannot keep it waiting forever.
            fcntl.flock(gate, fcntl.LOCK_EX)
            fcntl.flock(lock, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
            fcntl.flock(gate, fcntl.LOCK_UN)
        yield


def _open_to_lock(path: Path) -> int:
    """NFS locks only files that are open for writing. Another user's file is opened to read."""
    mode = os.O_RDWR if not path.exists() or os.access(path, os.W_OK) else os.O_RDONLY
    return os.open(path, mode | os.O_CREAT | os.O_NOFOLLOW, 0o666)


class _Operation(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def name(self) -> str: ...


@dataclass(frozen=True)
class Workspace:
    """This is the `generated` folder. No file in it holds its path, so it can be moved."""

    root: Path

    @classmethod
    def under(cls, generated_dir: StrPath) -> "Workspace":
        return cls(Path(generated_dir).absolute() / "generated")

    @property
    def manifest(self) -> Path:
        return self.root / "linalg" / _MANIFEST

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def store(self) -> Path:
        return self.root / _STORE

    def kept_files(self) -> list[Path]:
        """List the files that no output may replace."""
        return [self.manifest, self.store, *self.root.glob("linalg/*/*/*.mlir")]

    def folder(self, operation: _Operation) -> Path:
        return self.root / "linalg" / operation.kind / operation.name

    def source(self, operation: _Operation) -> Path:
        return self.folder(operation) / f"{operation.name}.mlir"


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Make a temporary folder, which a later run removes if this one is killed."""
    _remove_abandoned_folders(tempfile.gettempdir())
    with (
        tempfile.TemporaryDirectory(prefix=_TEMPORARY) as name,
        open(Path(name, _OWNER), "w") as owner,
    ):
        with suppress(OSError):
            fcntl.flock(owner, fcntl.LOCK_EX)
        yield Path(name)


@cache
def _remove_abandoned_folders(parent: str) -> None:
    """A folder is abandoned if its owner file can be locked, since a lock ends with its process."""
    for file in Path(parent).glob(f"{_TEMPORARY}*/{_OWNER}"):
        with suppress(OSError), file.open("r+") as owner:
            status = os.fstat(owner.fileno())
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _SECONDS_TO_LOCK:
                fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(file.parent)


def as_argument(path: StrPath) -> str:
    """Spell a path so that a command does not take a leading - or @ for a flag."""
    return f"./{path}" if str(path).startswith(("-", "@")) else str(path)
