"""The dispatches of one generate step."""

import io
import pickle
import pickletools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from .backends.registry import backend_of
from .core.errors import ProfilerError
from .core.files import StrPath, Workspace, describe_os_error, refuse_newer, write_atomically
from .core.target import Target
from .generators.filters import Filter, Names
from .operations.base import Operation
from .recipes.config import DEFAULT_CONFIG, Config, Dispatch

FORMAT_VERSION = 1
_FORMAT = "dispatch-profiler manifest"
_PROTOCOL = 4
_PLAIN_OPCODES = frozenset(
    [
        "PROTO",
        "FRAME",
        "STOP",
        "MARK",
        "MEMOIZE",
        "BINGET",
        "LONG_BINGET",
        "NONE",
        "NEWTRUE",
        "NEWFALSE",
        "BININT",
        "BININT1",
        "BININT2",
        "LONG1",
        "BINFLOAT",
        "SHORT_BINUNICODE",
        "BINUNICODE",
        "EMPTY_LIST",
        "APPEND",
        "APPENDS",
        "EMPTY_DICT",
        "SETITEM",
        "SETITEMS",
    ]
)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _unpickle(content: bytes) -> Any:
    # Reading the opcodes first also stops lengths and indices that would allocate gigabytes.
    for opcode, _, _ in pickletools.genops(content):
        if opcode.name not in _PLAIN_OPCODES:
            raise pickle.UnpicklingError("it holds more than plain data")
    return _PlainUnpickler(io.BytesIO(content)).load()


class Manifest:
    """A Manifest holds dispatches for one target, in the order they were added, without repeats."""

    def __init__(self, target: Target, dispatches: Iterable[Dispatch] = ()) -> None:
        self.target = target
        self._dispatches = dict.fromkeys(dispatches)

    def __iter__(self) -> Iterator[Dispatch]:
        return iter(self._dispatches)

    def __len__(self) -> int:
        return len(self._dispatches)

    def __repr__(self) -> str:
        return f"<Manifest of {len(self)} dispatches for {self.target}>"

    def extend(self, dispatches: Iterable[Dispatch]) -> None:
        self._dispatches |= dict.fromkeys(dispatches)

    def by_kind(self) -> dict[str, list[Dispatch]]:
        groups: dict[str, list[Dispatch]] = {}
        for dispatch in self:
            groups.setdefault(dispatch.operation.kind, []).append(dispatch)
        return groups

    def by_operation(self) -> dict[Operation, list[Dispatch]]:
        groups: dict[Operation, list[Dispatch]] = {}
        for dispatch in self:
            groups.setdefault(dispatch.operation, []).append(dispatch)
        return groups

    def filter(
        self,
        operation_kind: Names = None,
        dispatches: Names = None,
        ignore_dispatches: Names = None,
    ) -> "Manifest":
        """Select as the flags of the same names do. Selecting nothing is an error."""
        selection = Filter.parse(operation_kind, dispatches, ignore_dispatches)
        selected = Manifest(self.target, filter(selection.accepts, self))
        if self and not selected:
            operations = [operation.name for operation in self.by_operation()]
            raise selection.nothing_matches(operations + [dispatch.name for dispatch in self])
        return selected

    def with_defaults(self) -> "Manifest":
        """Add IREE's default to each operation, since speed-ups are relative to it."""
        groups = self.by_operation().items()
        dispatches = (d for op, group in groups for d in (Dispatch(op, DEFAULT_CONFIG), *group))
        return Manifest(self.target, dispatches)

    def dump(self, generated_dir: StrPath = ".") -> Path:
        """Write `generated/linalg/serialized_file.pkl` under the folder, and return its path."""
        data = {
            "format": _FORMAT,
            "format_version": FORMAT_VERSION,
            "target": self.target.to_dict(),
            "operations": [
                {"operation": operation.name, "configs": [d.config.to_dict() for d in group]}
                for operation, group in self.by_operation().items()
            ],
        }
        path = Workspace.under(generated_dir).manifest
        write_atomically(path, pickle.dumps(data, _PROTOCOL))
        return path

    @classmethod
    def load(cls, generated_dir: StrPath = ".") -> "Manifest":
        """Read the Manifest under a folder, or the file itself. No code in it can run."""
        given = Path(generated_dir)
        path = given if given.is_file() else Workspace.under(given).manifest
        cure = "Run `dispatch-profiler generate`"
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            raise ProfilerError(
                f"there is no Manifest at {path}. {cure} first, or pass --generated-dir."
            ) from None
        except OSError as error:
            raise ProfilerError(f"cannot read {describe_os_error(error)}") from error
        damaged = f"{path} is damaged, or is not a dispatch-profiler Manifest. {cure} again."
        try:
            data = _unpickle(content)
            if data["format"] != _FORMAT:
                raise ValueError(data["format"])
        except Exception as error:  # Unpickling bad bytes can raise nearly anything.
            raise ProfilerError(damaged) from error
        refuse_newer(str(path), data.get("format_version"), FORMAT_VERSION)
        try:
            dispatches = [
                Dispatch(Operation.parse(entry["operation"]), Config.from_dict(config))
                for entry in data["operations"]
                for config in entry["configs"]
            ]
            target = Target.from_dict(data["target"])
            backend_of(target).check_stored(target)
            return cls(target, dispatches)
        except (ProfilerError, LookupError, TypeError, ValueError, AttributeError) as error:
            raise ProfilerError(damaged) from error
