"""Finding kernels in a user's checkout, by the numbers in their names."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...core.errors import ProfilerError, quoted
from ...core.files import read_text

DEFAULT_LEVELS = (1, 2)
_ID = re.compile(r"(?:level)?\s*([0-9]{1,6})\s*[,/]\s*([0-9]{1,9})", re.IGNORECASE)
_NAME = re.compile(r"level([0-9]{1,6})/([0-9]{1,9})(?:_.*)?", re.DOTALL)
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class KernelFile:
    path: Path
    name: str
    """The name is like `level1/2_Name`, or is the stem of a file outside any checkout."""

    @property
    def id(self) -> tuple[int, int] | None:
        match = _NAME.fullmatch(self.name)
        return (int(match[1]), int(match[2])) if match else None

    def matches(self, selector: str) -> bool:
        """A selector is `LEVEL,ID`, a path, or the start of a name, with or without the level."""
        with suppress(OSError, ValueError):
            if selector.endswith(".py") and self.path.samefile(selector):
                return True
        if match := _ID.fullmatch(selector.strip()):
            return self.id == (int(match[1]), int(match[2]))
        prefix = selector.strip().replace("\\", "/").lower()
        names = (f"{self.name}.py".lower(), self.path.name.lower())
        return bool(prefix) and any(name.startswith(prefix) for name in names)


class Checkout:
    """A checkout is the repository, the folder that holds the levels, or one kernel's file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def kernels(self) -> list[KernelFile]:
        if self._folder.is_file():
            return [alone(self._folder)]
        for root in (self._folder, self._folder / "KernelBench"):
            files = (
                KernelFile(p.absolute(), f"{p.parent.name}/{p.stem}")
                for p in root.glob("level*/*.py")
            )
            if found := [each for each in files if each.id]:
                return sorted(found, key=lambda each: (each.id, each.name))
        raise ProfilerError(
            f"{self._folder} holds no level1/1_Name.py. Point --kernelbench-dir at a checkout of "
            "ScalingIntelligence/KernelBench, or name a kernel's file."
        )

    def select(self, selectors: Sequence[str], levels: Sequence[int]) -> list[KernelFile]:
        chosen = [each for selector in selectors for each in self._matching(selector)]
        if not selectors and self._folder.is_file():
            return self.kernels
        if levels or not selectors:
            for level in levels or DEFAULT_LEVELS:
                found = [each for each in self.kernels if each.id and each.id[0] == level]
                if levels and not found:
                    raise ProfilerError(f"{self._folder} has no level{level}.")
                chosen += found
        if not chosen:
            raise ProfilerError(f"{self._folder} has no level 1 or 2. Choose one with --level.")
        return list(dict.fromkeys(chosen))

    def listed(self, name: str) -> KernelFile | None:
        """Find the kernel that a list names. Files get renamed, so its number is enough."""
        wanted = KernelFile(Path(name), name.replace("\\", "/").removesuffix(".py"))
        alike = [each for each in self.kernels if each.name == wanted.name]
        alike += [each for each in self.kernels if wanted.id and each.id == wanted.id]
        return alike[0] if alike else None

    def _matching(self, selector: str) -> list[KernelFile]:
        if selector.endswith(".py") and Path(selector).is_file():
            return [alone(Path(selector))]
        if found := [each for each in self.kernels if each.matches(selector)]:
            return found
        raise ProfilerError(
            f"no kernel in {self._folder} matches {quoted(selector)}. Write LEVEL,ID as in 2,17, "
            "the start of a name as in level1/2_, or a file's path."
        )


def alone(path: Path) -> KernelFile:
    in_level = KernelFile(path.absolute(), f"{path.absolute().parent.name}/{path.stem}")
    return in_level if in_level.id else KernelFile(path.absolute(), path.stem)


def ignored_selectors(given: Iterable[str], file: Path | None) -> list[str]:
    """An ignore file has a selector on each line, and comments after #."""
    lines = read_text(file, _MAX_BYTES).splitlines() if file else []
    return [text for line in (*given, *lines) if (text := line.partition("#")[0].strip())]
