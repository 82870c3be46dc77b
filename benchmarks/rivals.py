"""What the benchmarks time beside IREE's kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import profiler
from profiler.measure.verify import OperationWorkload, Workload


@dataclass(frozen=True)
class Torch:
    """torch.matmul on the CPU, in f32, into a kept output."""

    def prepare(self, workload: OperationWorkload) -> Callable[[], object]:
        import torch

        operation = workload.operation
        lhs, rhs = (torch.from_numpy(array.astype("float32")) for array in workload.inputs())
        lhs = lhs.mT if operation.lhs_transposed else lhs
        rhs = rhs.mT if operation.rhs_transposed else rhs
        out = torch.empty(operation.result_shape)
        return lambda: torch.matmul(lhs, rhs, out=out)


@dataclass(frozen=True)
class Loaded:
    """An output folder, called as users call it."""

    folder: Path

    def prepare(self, workload: Workload) -> Callable[[], object]:
        model = profiler.load(self.folder)
        feed = dict(zip(model.functions["main"], workload.inputs(), strict=True))
        return lambda: model.run(feed).values()


@dataclass(frozen=True)
class OnnxRuntime:
    """It runs with all its graph optimizations."""

    path: Path
    threads: int

    def prepare(self, workload: Workload) -> Callable[[], object]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = self.threads, 1
        # Or its threads go on spinning into the next rival's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(self.path, options, ["CPUExecutionProvider"])
        names = [each.name for each in session.get_inputs()]
        return partial(session.run, None, dict(zip(names, workload.inputs(), strict=True)))


@dataclass(frozen=True)
class OpenVino:
    """It runs for the inputs' own shapes, and without copying inputs or outputs."""

    path: Path
    threads: int
    is_f32: bool = True
    """Its own default is bf16 on a CPU that has that."""

    def prepare(self, workload: Workload) -> Callable[[], object]:
        import openvino

        core, arrays = openvino.Core(), workload.inputs()
        model = core.read_model(self.path)
        model.reshape({place: list(array.shape) for place, array in enumerate(arrays)})
        settings = {"INFERENCE_NUM_THREADS": self.threads}
        settings |= {"INFERENCE_PRECISION_HINT": "f32"} if self.is_f32 else {}
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return partial(request.infer, arrays, share_inputs=True, share_outputs=True)
