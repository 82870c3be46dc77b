"""cuBLAS, through PyTorch, as a rival of our kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..operations.base import Operation
from ..operations.matmul import Matmul

_TYPES = {
    "f64": "float64",
    "f32": "float32",
    "tf32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
}


def can_race_cublas(operation: Operation) -> bool:
    is_plain = isinstance(operation, Matmul) and not operation.weight_type and not operation.ranges
    return is_plain and operation.inputs[0].element in _TYPES and _torch_has_cuda()


@cache
def _torch_has_cuda() -> bool:
    """By its libraries, since importing it takes seconds."""
    package = find_spec("torch")
    folders = (package and package.submodule_search_locations) or []
    return any(Path(folder, "lib", "libtorch_cuda.so").exists() for folder in folders)


@dataclass(frozen=True)
class CuBlas:
    """As ours are timed: `repeats` launches on a stream into a kept result, and then one wait."""

    device_index: int
    repeats: int

    def prepare(self, workload: Any) -> Callable[[], object]:
        import torch

        operation, settings = workload.operation, torch.backends.cuda.matmul
        settings.allow_tf32 = operation.input_type == "tf32"
        settings.allow_fp16_reduced_precision_reduction = False
        settings.allow_bf16_reduced_precision_reduction = False
        torch.cuda.set_device(self.device_index)
        given, wanted = (
            getattr(torch, _TYPES[each]) for each in (operation.input_type, operation.result_type)
        )
        arrays = (array.astype(operation.blas_type) for array in workload.inputs()[:2])
        lhs, rhs = operation.from_stored(
            *(torch.from_numpy(each).to("cuda", given) for each in arrays)
        )
        out = torch.empty(operation.result_shape, dtype=wanted, device="cuda")
        options = {"out_dtype": wanted} if wanted != given else {}
        multiply = partial(
            torch.bmm if operation.batched else torch.mm, lhs, rhs, out=out, **options
        )

        def launch() -> None:
            for _ in range(self.repeats):
                multiply()
            torch.cuda.synchronize()

        return launch
