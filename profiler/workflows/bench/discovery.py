"""Finding benchmark files, and naming them."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...core.errors import ProfilerError, quoted
from ...generators.filters import matches

PREFIX = "benchmark_"


@dataclass
class BenchmarkFile:
    path: Path
    label: str = ""
    """An id has this before its colon."""
    functions: list[str] = field(default_factory=list)
    """These are patterns, of which `*` selects all."""

    def selects(self, function: str) -> bool:
        return any(_selects(wanted, function) for wanted in self.functions)


def _selects(wanted: str, function: str) -> bool:
    """A name selects only itself, with or without its prefix."""
    return matches(wanted, function) if "*" in wanted else function in (wanted, PREFIX + wanted)


def unmatched(files: Sequence[BenchmarkFile], ids: Sequence[str]) -> list[str]:
    """List the functions that were asked for by name, and that none of the ids has."""
    found = [each.rpartition(":")[2] for each in ids]
    asked = dict.fromkeys(w for file in files if file.label not in ids for w in file.functions)
    return [w for w in asked if w != "*" and not any(_selects(w, each) for each in found)]


def find_files(arguments: Sequence[str]) -> tuple[list[BenchmarkFile], list[str]]:
    """Find the files under the paths, and the arguments that are patterns of ids instead."""
    files: dict[Path, BenchmarkFile] = {}
    patterns = [each for each in arguments if _is_pattern(each)]
    for argument in [each for each in arguments if each not in patterns] or ["."]:
        place, _, function = (
            (argument, "", "") if os.path.exists(argument) else argument.rpartition("::")
        )
        if not os.path.exists(place):
            raise ProfilerError(f"there is no file or folder {quoted(place or argument)}.")
        for path in _files_under(Path(place)):
            found = files.setdefault(path.resolve(), BenchmarkFile(path.resolve()))
            found.functions.append(function or "*")
    if not files:
        raise ProfilerError(
            f"there is no {PREFIX}*.py under {' or '.join(arguments) or 'this folder'}."
        )
    _label(list(files.values()))
    return list(files.values()), patterns


def _is_pattern(argument: str) -> bool:
    looks_like_path = "::" in argument or (argument.endswith(".py") or "/" in argument) > (
        ":" in argument
    )
    return not looks_like_path and not os.path.exists(argument)


def _files_under(place: Path) -> list[Path]:
    if not place.is_dir():
        return [place]
    found = []
    for folder, folders, names in os.walk(place):
        # Hidden folders and virtual environments hold other projects' benchmarks.
        folders[:] = sorted(
            name
            for name in folders
            if name[0] != "." and not Path(folder, name, "pyvenv.cfg").exists()
        )
        found += [
            Path(folder, n) for n in sorted(names) if n.startswith(PREFIX) and n.endswith(".py")
        ]
    return found


def _label(files: Sequence[BenchmarkFile]) -> None:
    """Label each file by its stem, with as many folders as tell it from its namesakes."""
    depth = 1
    while waiting := [file for file in files if not file.label]:
        labels = ["/".join(file.path.with_suffix("").parts[-depth:]) for file in waiting]
        counts = Counter(labels)
        for file, label in zip(waiting, labels, strict=True):
            if counts[label] == 1 or depth > len(file.path.parts):
                file.label = label
        depth += 1
