"""A kernel's inputs and PyTorch's answers, as the worker makes them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ...core.arrays import Array
from ...models.samples import RELATIVE_ERROR
from ...operations.cases import Case
from .spec import KernelSpec

# For results that are zero but for rounding, such as the mean of normalized values.
_ABSOLUTE_SHARE = 0.01


@dataclass(frozen=True)
class KernelWorkload:
    spec: KernelSpec
    is_frozen: bool
    """A frozen kernel has its weights in the compiled module, and not among its inputs."""

    @cached_property
    def loaded(self) -> Any:
        from .in_torch.loading import load

        return load(self.spec, "cpu")

    def inputs(self) -> list[Array]:
        state = () if self.is_frozen else self.loaded.state.values()
        return _arrays([*self.loaded.tensors, *state])

    def weights(self) -> list[int]:
        return []

    def cases(self) -> list[Case]:
        from .in_torch.loading import load

        # A kernel may change its inputs or its state, so the answer comes from a copy.
        copy, relative = load(self.spec, "cpu"), RELATIVE_ERROR[self.spec.dtype]
        expected = list(_caller(copy.model, copy.arguments)())
        return [
            Case("random inputs", self.inputs(), expected, relative * _ABSOLUTE_SHARE, relative)
        ]


@dataclass(frozen=True)
class Eager:
    def prepare(self, workload: KernelWorkload) -> Callable[[], Iterator[Array]]:
        return _caller(workload.loaded.model, workload.loaded.arguments)


@dataclass(frozen=True)
class TorchCompiled:
    options: Mapping[str, Any] = field(hash=False)

    def prepare(self, workload: KernelWorkload) -> Callable[[], Iterator[Array]]:
        import torch

        from ..torch_backend import backend
        from .in_torch.loading import load

        torch.compiler.reset()
        copy = load(workload.spec, "cpu")
        compiled = torch.compile(copy.model, backend=backend, options=dict(self.options))
        return _caller(compiled, copy.arguments)


def _caller(model: Any, arguments: list[Any]) -> Callable[[], Iterator[Array]]:
    """Results are converted only when they are read, which timing never does."""
    import torch

    from .in_torch.tracing import results_of

    def converted(returned: Any) -> Iterator[Array]:
        yield from _arrays(results_of(returned))

    torch.set_grad_enabled(False)
    return lambda: converted(model(*arguments))


def _arrays(tensors: list[Any]) -> list[Array]:
    from ...models.importers.torch.program import to_numpy

    return list(map(to_numpy, tensors))
