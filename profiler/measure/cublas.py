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
    """A call is `repeats` products into a kept result, and then one wait, as ours are timed.

    They are replayed from a CUDA graph, since Python launches more slowly than small kernels run.
    """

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

        multiply()  # cuBLAS cannot set itself up while a graph is captured.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for _ in range(self.repeats):
                multiply()

        # The default argument keeps the tensors alive, since the graph holds only addresses.
        def launch(_kept: object = multiply) -> None:
            graph.replay()
            torch.cuda.synchronize()

        return launch
