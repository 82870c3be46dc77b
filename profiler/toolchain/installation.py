"""Finding IREE without importing it."""

import importlib.metadata
import importlib.util
import os
import re
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..core.errors import ProfilerError

SUPPORTED_IREE = "3.14"
PACKAGES = ("iree-base-compiler", "iree-base-runtime")


@dataclass(frozen=True)
class Installation:
    """This describes an iree-compile. `path` is None if there is none."""

    path: Path | None
    version: str
    identity: str
    """The identity changes whenever the compiler's output might."""

    def require(self) -> Path:
        if self.path is None:
            raise ProfilerError(
                "something has to be compiled, and IREE's compiler is not installed. Run: "
                f"pip install 'iree-base-compiler=={SUPPORTED_IREE}.*', or pass --iree-bin-dir."
            )
        return self.path


def _package_version(name: str) -> str | None:
    try:
        version = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
    if not version.startswith(SUPPORTED_IREE + "."):
        raise ProfilerError(
            f"{name} {version} is installed, and only IREE {SUPPORTED_IREE} is supported. "
            f"Run: pip install '{name}=={SUPPORTED_IREE}.*'"
        )
    return version


def check_versions() -> None:
    """Refuse an unsupported IREE before it fails in some obscure way."""
    for name in PACKAGES:
        _package_version(name)


@cache
def runtime_version() -> str:
    version = _package_version("iree-base-runtime")
    if version is None:
        raise ProfilerError(
            f"IREE's runtime is not installed. "
            f"Run: pip install 'iree-base-runtime=={SUPPORTED_IREE}.*'"
        )
    return version


def find_compiler(bin_dir: Path | None = None) -> Installation:
    if bin_dir is not None:
        return _in_folder(bin_dir)
    try:
        package = importlib.util.find_spec("iree.compiler")
    except (ImportError, ValueError):
        package = None
    version = _package_version("iree-base-compiler") if package else None
    if package and version and package.submodule_search_locations:
        # The console script of the same name costs 0.4 s more each time.
        path = Path(package.submodule_search_locations[0]) / "_mlir_libs" / "iree-compile"
        if path.is_file():
            return Installation(path, version, version)
    return Installation(None, runtime_version(), runtime_version())


def require_bindings() -> None:
    """Models are read and rewritten through the compiler's package, whichever compiler builds."""
    find_compiler().require()


def _in_folder(bin_dir: Path) -> Installation:
    path = bin_dir.absolute() / "iree-compile"
    if not path.is_file() or not os.access(path, os.X_OK):
        raise ProfilerError(
            f"{bin_dir} holds no iree-compile. Point --iree-bin-dir at IREE's tools."
        )
    try:
        banner = subprocess.run(
            [path, "--version"], capture_output=True, text=True, errors="replace", timeout=30
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProfilerError(f"{path} does not run ({error}). Check --iree-bin-dir.") from error
    match = re.search(r"IREE compiler version (\d+\.\d+\.\d+)", banner)
    version = match[1] if match else "unknown"
    if match and not version.startswith(SUPPORTED_IREE + "."):
        raise ProfilerError(
            f"{path} is IREE {version}, and only {SUPPORTED_IREE} is supported. "
            "Point --iree-bin-dir at a build of that."
        )
    # A developer's build changes without its version, and most of it is in the shared library.
    parts = [
        path,
        *path.parent.glob("libIREECompiler*"),
        *path.parent.glob("../lib/libIREECompiler*"),
    ]
    stamps = [(part.stat().st_size, part.stat().st_mtime_ns) for part in parts]
    return Installation(path, version, f"{version} {stamps}")
