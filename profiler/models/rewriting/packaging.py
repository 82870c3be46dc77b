"""Writing a module for the compiler, with its weights inside it or in files beside it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..graph.files import save_bytecode
from ..graph.ir import Module
from ..model import Parameters
from ..weights import Weights

# Above this size, a build that is only timed reads its weights from files, to compile faster.
_MOST_EMBEDDED_BYTES = 8 << 20
_MOST_BYTES_AS_TEXT = 1 << 20


@dataclass(frozen=True)
class Packaging:
    """How the user wants a model to be built."""

    flags: Sequence[str] = ()
    """The user's own flags apply to every build."""
    parameters: Parameters = ()
    keeps_weights_outside: bool = False
    can_read_files: bool = True
    allows_bytecode: bool = False
    """Text takes two bytes for each byte of the weights that it holds."""


@dataclass(frozen=True)
class Packager:
    packaging: Packaging
    weights: Weights
    module_bytes: int
    weight_bytes: int
    """`weight_bytes` counts the module and the weights that were set aside from it."""
    keeps_locations: bool

    def write_for_timing(self, module: Module, path: Path) -> Parameters:
        is_large = self.weight_bytes > _MOST_EMBEDDED_BYTES and self.packaging.can_read_files
        if not (is_large or self.packaging.keeps_weights_outside):
            self.weights.embed(module)
        save_bytecode(module, path)
        return self._parameter_files(module, path)

    def write_final(self, module: Module, path: Path) -> Parameters:
        if self.packaging.keeps_weights_outside:
            self.weights.move_to_prepared(module)
            size = self.module_bytes
        else:
            self.weights.embed(module)
            size = self.weight_bytes
        if self.packaging.allows_bytecode and size > _MOST_BYTES_AS_TEXT:
            save_bytecode(module, path)
        else:
            with path.open("wb") as file:
                module.operation.print(
                    file=file, binary=True, enable_debug_info=self.keeps_locations
                )
        return self._parameter_files(module, path)

    def _parameter_files(self, module: Module, path: Path) -> Parameters:
        return self.weights.files_for(module, path.with_name(f"{path.name}.irpa"))


def flag_file(flags: Sequence[str]) -> str:
    """Write flags as `iree-compile @FILE` reads them."""
    return "".join(f"{shlex.quote(flag)}\n" for flag in flags)
