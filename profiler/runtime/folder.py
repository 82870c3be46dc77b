"""Reading the output folder of `tune-model`, and checking that its files belong together."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from .description import (
    MODULE_FILE,
    DescribedBuild,
    DescribedFile,
    ModelDescription,
    parse_description,
)
from .errors import ProfilerError, error_context
from .files import digest_of, mapped, read_json, reading

DESCRIPTION_FILE, CONFIGS_FILE = "model.json", "tuned.json"
WEIGHTS_FILE, MLIR_FILE = "weights.irpa", "tuned_model.mlir"
BUILD_FILES = (MODULE_FILE, MLIR_FILE, "tuned_model.flags", CONFIGS_FILE)
INCOMING = ".incoming"
"""While a folder's files are being replaced, this subfolder has all of the new ones."""
_CURE = "Copy the whole folder again, or run tune-model again."


def build_files(arch: str) -> list[str]:
    """Name a build's files. All but a folder's first build have their architecture in the name."""
    return [name.replace(".", f".{arch}.") if arch else name for name in BUILD_FILES]


@dataclass(frozen=True)
class ModuleFiles:
    """A compiled module needs the files of its weights, each under its scope."""

    module: Path
    parameters: tuple[tuple[str, Path], ...] = ()
    expected: Mapping[Path, DescribedFile] = field(default_factory=dict, compare=False)

    def check_sizes(self) -> None:
        for path, expected in self.expected.items():
            with reading(path):
                size = path.stat().st_size
            if size != expected.size:
                raise ProfilerError(
                    f"{path} has {size:,} bytes, and {DESCRIPTION_FILE} expects {expected.size:,}: "
                    f"it is cut short, or from another build. {_CURE}"
                )

    def check_contents(self) -> None:
        for path, expected in self.expected.items():
            with reading(path):
                digest = digest_of(path)
            if digest != expected.sha256:
                raise ProfilerError(
                    f"{path} is not the file that {DESCRIPTION_FILE} describes: it is damaged, or "
                    f"from another build. {_CURE}"
                )


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    """The current build's files are directly in this folder."""
    description: ModelDescription

    def files_of(self, build: DescribedBuild) -> ModuleFiles:
        names = [build.module, *(name for _, name in build.parameters)]
        paths, recorded = {name: self._find(name) for name in names}, self.description.files
        files = ModuleFiles(
            paths[build.module],
            tuple((scope, paths[name]) for scope, name in build.parameters),
            {paths[name]: recorded[name] for name in names if name in recorded},
        )
        files.check_sizes()
        return files

    def _find(self, name: str) -> Path:
        path = self.path.absolute() / name
        with reading(path):
            # A user's own parameter file may be shipped inside the folder. Its digest is checked.
            shipped = self.path.absolute() / path.name
            if name in self.description.files and not path.is_file() and shipped.is_file():
                return shipped
            if not path.is_file():
                raise ProfilerError(
                    f"{path} is missing, and {self.path / DESCRIPTION_FILE} needs it."
                )
        return path


def read_folder(folder: Path) -> OutputFolder:
    """Read a folder's description. The oldest folders have none, and only `main` is known."""
    with reading(folder):
        if (folder / INCOMING).is_dir():
            folder /= INCOMING
        has_description = (folder / DESCRIPTION_FILE).exists()
        if not has_description and not (folder / CONFIGS_FILE).is_file():
            raise ProfilerError(
                f"{folder} is not an output folder of tune-model: it has no {DESCRIPTION_FILE}."
            )
    path = folder / (DESCRIPTION_FILE if has_description else CONFIGS_FILE)
    data = read_json(path)
    if not has_description and isinstance(data, dict):
        data["functions"] = {"main": None}
    with error_context(path):
        description = parse_description(data)
    if description.has_state is None:  # An older folder does not say, but its MLIR may show it.
        with suppress(ProfilerError):
            description = replace(
                description, has_state=mapped(folder / MLIR_FILE).find(b" mutable ") >= 0
            )
    return OutputFolder(folder, description)
