"""Where a model comes from: it is imported from there, and checked against what runs there.

Importers and other runtimes can crash, so a file's are kept in a child process.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from ..core.arrays import Array
from ..core.child import ChildError
from ..core.errors import ProfilerError, error_context, require_extra, summary_of
from ..core.helper import Helper
from ..runtime.session import state_pairs
from .dataflow import Dataflow, Probe
from .model import Model, format_of, logits_of
from .samples import ModelWorkload, Reference
from .signature import Sizes

_PATIENCE_SECONDS = 1800
_PACKAGES = {"onnx": ("onnx", "onnx_ir"), "torch": ("torch",)}
_RUNTIMES = {"onnx": "ONNX Runtime", "torch": "PyTorch"}


@dataclass(frozen=True)
class SourceRival:
    """A model's own runtime, which the worker times beside our build."""

    kind: str
    path: Path
    threads: int
    outputs: tuple[int, ...] = ()
    """If any places are given, only those outputs are asked for."""

    def prepare(self, workload: ModelWorkload) -> Callable[[], object]:
        module = import_module(f".importers.{self.kind}.timing", __package__)
        call: Callable[[], object] = module.timed_call(
            self.path, self.threads, workload.inputs(), self.outputs
        )
        return call


class Source:
    def __init__(self, given: Any, outputs: Sequence[str] = (), last_logits: bool = False) -> None:
        """A source is a path, or a program from torch.export."""
        is_file = isinstance(given, Path)
        self._given, self._kind = given, format_of(given) if is_file else "torch"
        self.name = str(given) if is_file else "the PyTorch model"
        if self._kind != "mlir":
            require_extra(self._kind, *_PACKAGES[self._kind])
        self._wanted, self._places = outputs, list[int]()
        self._last_logits, self._logits = last_logits, 0
        self._sizes = Sizes()
        self._helper = Helper("importer") if is_file else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the child process. A later call starts a new one."""
        if self._helper:
            self._helper.close()

    def model(self, folder: Path, sizes: Sizes, function: str | None = None) -> Model:
        self._sizes = sizes
        model = self._imported(folder, sizes, function, (), self._wanted, self._last_logits)
        if self._wanted:
            self._places = list(model.outputs.values())
        if self._last_logits:
            self._logits = list(model.outputs).index(logits_of(model.outputs))
        return model

    def showing(self, values: Sequence[str], folder: Path, sizes: Sizes) -> Model:
        """Import a model that returns these values."""
        return self._imported(folder, sizes, None, values, (), False)

    def with_cuts(self, cuts: Sequence[str], folder: Path) -> Model:
        """Import what `model` did, with these values after its outputs."""
        outputs = self.dataflow().outputs
        shown = [*([outputs[place] for place in self._places] or outputs), *cuts]
        model = self._imported(folder, self._sizes, None, shown, (), self._last_logits)
        return replace(model, cuts=len(cuts))

    def _imported(self, folder: Path, *choices: Any) -> Model:
        folder.mkdir(exist_ok=True)
        with error_context(self.name):
            model: Model = self._call("cannot be read as a model", "import_model", folder, *choices)
        return replace(model, name=self.name)

    def with_primed_examples(self, model: Model) -> Model:
        """Give an ONNX decoder sample inputs whose cache it has filled itself, if it can."""
        names = [each.name for each in model.inputs]
        if (
            self._kind == "onnx"
            and "input_ids" in names
            and state_pairs(names, list(model.outputs))
        ):
            with suppress(ProfilerError):  # The check says why it does not run.
                examples = self._call("it does not run", "primed_inputs", model.inputs)
                return replace(model, examples=examples)
        return model

    def reference(self, calls: Sequence[Sequence[Array]]) -> Reference | None:
        """Run the model in its own runtime, or return None for MLIR, which has none but IREE."""
        if self._kind == "mlir":
            return None
        return self._as_built(self._call("it does not run", "reference", calls))

    def probed(self, calls: Sequence[Sequence[Array]], probe: Probe) -> list[list[Array]]:
        """Return each call's outputs, and then the values that the probe shows."""
        found = self._call("it does not run", "probed", calls, probe)
        count = len(found[0]) - len(probe.shown)
        outputs = self._as_built(Reference("", [call[:count] for call in found])).outputs
        return [[*own, *call[count:]] for own, call in zip(outputs, found, strict=True)]

    def dataflow(self) -> Dataflow:
        flow: Dataflow = self._call("it does not run", "dataflow")
        return flow

    def cuts_for(self, arrays: Sequence[Array]) -> list[str]:
        """Name the values in front of the places where rounding errors leap on these inputs."""
        return list(self._call("it does not run", "cuts_for", arrays))

    def _as_built(self, whole: Reference) -> Reference:
        """Keep those of the source's outputs that the build has."""
        kept = whole.only(self._places) if self._places else whole
        return kept.at_last_position(self._logits) if self._last_logits else kept

    @property
    def runtime(self) -> str:
        """Name what users run the source in, which is nothing for MLIR."""
        return _RUNTIMES.get(self._kind, "")

    def rival(self, folder: Path, threads: int) -> SourceRival:
        """A program that is in memory reaches the worker through a file in `folder`."""
        if isinstance(self._given, Path):
            return SourceRival(self._kind, self._given.absolute(), threads, tuple(self._places))
        try:
            import_module("torch").export.save(self._given, folder / "source.pt2")
        except Exception as error:  # It pickles the user's own types.
            raise ProfilerError(f"torch.export cannot save it ({summary_of(error)})") from error
        return SourceRival(self._kind, folder / "source.pt2", threads)

    def _call(self, failure: str, name: str, *arguments: Any) -> Any:
        request = (self._kind, name, self._given, *arguments)
        try:
            return (
                self._helper.call(_PATIENCE_SECONDS, _perform, *request)
                if self._helper
                else _perform(*request)
            )
        except ProfilerError:
            raise
        except ChildError as error:
            raise ProfilerError(f"{failure}: {error}") from None
        except Exception as error:  # Torch and its importer raise errors of many types.
            raise ProfilerError(f"{failure}: {summary_of(error)}") from error


def _perform(kind: str, name: str, *arguments: Any) -> Any:
    modules = {"torch": "torch.program", "onnx": "onnx.program", "mlir": "mlir_module"}
    return getattr(import_module(f".importers.{modules[kind]}", __package__), name)(*arguments)
