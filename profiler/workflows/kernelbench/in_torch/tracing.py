"""From a kernel to MLIR."""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from ....backends.registry import resolve_target
from ....core.errors import ProfilerError
from ....core.files import temporary_folder
from ....core.limits import usable_memory
from ....models.graph.files import save_bytecode
from ....models.importers.torch.program import import_model, to_mlir, to_numpy
from ....models.model import Model
from ....models.rewriting.lowering import TO_LINALG
from ....models.signature import Sizes
from ....toolchain.compiler import CompileOptions, Compiler
from ..spec import Converted, KernelSpec, Request
from .loading import Loaded, load
from .scaling import cost_of, scaled


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """This wraps a kernel as a function of its inputs, followed by its weights."""

    def __init__(self, loaded: Loaded, *, owns_state: bool) -> None:
        super().__init__()
        self._loaded, self._names = loaded, [] if owns_state else list(loaded.state)
        self.model = loaded.model if owns_state else None

    def forward(self, *tensors: Any) -> list[Any]:
        count = len(tensors) - len(self._names)
        arguments = tuple(self._loaded.with_tensors(list(tensors[:count])))
        state = dict(zip(self._names, tensors[count:], strict=True))
        if self.model is not None:
            return results_of(self.model(*arguments))
        return results_of(torch.func.functional_call(self._loaded.model, state, arguments))


def results_of(returned: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(returned) if torch.is_tensor(leaf)]


def convert(request: Request) -> Converted:
    warnings.simplefilter("ignore")
    spec = scaled(request.spec, request.limits) if request.limits else request.spec
    cost, loaded = cost_of(spec), load(spec, "meta")
    if request.is_run and cost.bytes > usable_memory() // 2:
        raise ProfilerError(
            f"at this size its tensors take {cost.bytes / 2**30:.1f} GiB, too much for this machine"
        )
    # Fake tensors have no data, as those on the meta device, but constants beside them keep theirs.
    with FakeTensorMode(allow_non_fake_inputs=True):
        shapes = (*loaded.tensors, *loaded.state.values())
        fakes = tuple(torch.empty(each.shape, dtype=each.dtype) for each in shapes)
    program = torch.export.export(_Flat(loaded, owns_state=False), fakes)
    results = [value.meta["val"].shape for value in program.graph.output_node().args[0]]
    draws = [
        n for n in program.graph.nodes if re.match(r"aten\.(rand|normal|bernoulli)", str(n.target))
    ]
    return Converted(
        "" if request.is_frozen else _in_linalg(program, request.bin_dir),
        spec.sizes,
        tuple(tuple(tensor.shape) for tensor in loaded.tensors),
        tuple(map(tuple, results)),
        cost.flops,
        cost.kernel_class,
        bool(draws),
    )


def _in_linalg(program: Any, bin_dir: Path | None) -> str:
    with temporary_folder() as name:
        source, output = Path(name, "torch.mlirbc"), Path(name, "linalg.mlir")
        save_bytecode(to_mlir(program), source)
        compiler = Compiler(Path(name), resolve_target("cpu"), CompileOptions(bin_dir=bin_dir))
        if problem := compiler.for_models().convert(source, TO_LINALG, output):
            raise ProfilerError(problem)
        # In upstream's dialects where it can be, so that other tools read it too.
        text = output.read_text().replace("util.func public ", "func.func ")
        return text.replace("util.return", "return")


def frozen(spec: KernelSpec, path: Path) -> Model:
    """Import the kernel as a model, with constant weights."""
    loaded = load(spec, "cpu")
    program = torch.export.export(_Flat(loaded, owns_state=True), tuple(loaded.tensors))
    model = import_model(program, path.parent, Sizes())
    if model.state:
        raise ProfilerError(f"it updates {', '.join(model.state)} in place.")
    return replace(
        model,
        name=spec.name,
        examples=list(map(to_numpy, loaded.tensors)),
    )
