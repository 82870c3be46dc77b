"""A model in linalg, from any of the forms that users have."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.arrays import Array
from ..core.child import ChildError
from ..core.errors import ProfilerError, error_context, require_extra
from ..core.files import describe_os_error, digest_of
from ..core.helper import Helper
from ..core.program import Program
from ..recipes.programs import KEEP_F64
from ..toolchain.compiler import Compiler
from .bindings import parse_file, run_passes
from .signature import Input, Sizes

TO_LINALG = ("--compile-to=input", "--iree-torch-emit-async-entry-points=false", KEEP_F64)
# Shapes that were dynamic become static only by way of the ops that computed them.
_SIMPLIFY = "inline,canonicalize,cse," + "resolve-shaped-type-result-dims,canonicalize,cse," * 3
_IMPORT_SECONDS = 1800
_FORMATS = {".onnx": "onnx", ".pt2": "torch"}
_CHECKPOINTS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")


@dataclass(frozen=True)
class Model:
    name: str
    """For messages."""
    path: Path
    """MLIR in any dialect that IREE takes."""
    inputs: list[Input] = field(default_factory=list)
    examples: list[Array] = field(default_factory=list)
    """Inputs that came with it."""
    is_as_written: bool = False


def format_of(path: Path) -> str:
    try:
        path.open("rb").close()
    except OSError as error:
        raise ProfilerError(f"cannot read {describe_os_error(error, path)}") from error
    if path.suffix.lower() in _CHECKPOINTS:
        raise ProfilerError(
            f"{path} is a checkpoint, not a program. Save a .pt2 file with torch.export.save."
        )
    return _FORMATS.get(path.suffix.lower(), "mlir")


def import_model(path: Path, folder: Path, sizes: Sizes, function: str | None) -> Model:
    """Its entry point is `main`, and has static shapes."""
    kind = format_of(path)
    if kind != "mlir":
        require_extra(kind, kind)
    output = folder / "imported.mlirbc"
    with Helper("importer") as helper, error_context(path):
        try:
            found = helper.call(_IMPORT_SECONDS, _import, kind, path, output, sizes, function)
        except ChildError as error:
            raise ProfilerError(f"cannot be read as a model: {error}") from None
    return Model(str(path), output, *found)


def _import(
    kind: str, path: Path, output: Path, sizes: Sizes, function: str | None
) -> tuple[list[Input], list[Array]]:
    if kind == "torch":
        from .importers.torch_program import import_pt2

        return import_pt2(path, output, sizes)
    if kind == "onnx":
        from .importers.onnx_graph import import_onnx

        return import_onnx(path, output, sizes), []
    from .importers.mlir_module import import_mlir

    return import_mlir(path, output, sizes, function), []


def lower(model: Model, folder: Path, compiler: Compiler) -> Path:
    """The model in linalg, as bytecode."""
    output = folder / "linalg.mlirbc"
    if problem := compiler.convert(model.path, [*TO_LINALG, "--emit-mlir-bytecode"], output):
        raise ProfilerError(f"{model.name}: IREE cannot compile it: {problem}")
    return output


def simplified(source: Path) -> Any:
    module = parse_file(source)
    try:
        run_passes(module, _SIMPLIFY + "symbol-dce")
    except ProfilerError as error:
        raise ProfilerError(
            f"the model is not valid at these sizes: {error}. Check each --dim."
        ) from None
    return module


def file_program(path: Path, flags: Sequence[str], evidence: Sequence[str] = ()) -> Program:
    return Program(digest_of(path), "main", tuple(flags), tuple(evidence), file=path)


def write_text(module: Any, path: Path) -> None:
    with path.open("wb") as file:
        module.operation.print(file=file, binary=True, assume_verified=True)
