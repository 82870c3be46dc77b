"""What the benchmarks time beside IREE's kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from profiler.backends.cpu.backend import CpuBackend
from profiler.core.operation import Operation
from profiler.core.program import Program
from profiler.core.target import Target
from profiler.emitters.builder import tensor_type
from profiler.measure.reference import OperationWorkload
from profiler.measure.verify import Workload

_PEAK_STEPS, _PEAK_SUMS = 2_000_000, 12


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
class OnnxRuntime:
    """With all its graph optimizations, on one thread."""

    path: Path

    def prepare(self, workload: Workload) -> Callable[[], object]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        session = onnxruntime.InferenceSession(self.path, options, ["CPUExecutionProvider"])
        names = [each.name for each in session.get_inputs()]
        return partial(session.run, None, dict(zip(names, workload.inputs(), strict=True)))


@dataclass(frozen=True)
class TorchEager:
    build: Callable[[], Callable[..., object]]

    def prepare(self, workload: Workload) -> Callable[[], object]:
        import torch

        module, inputs = self.build(), list(map(torch.from_numpy, workload.inputs()))
        return torch.inference_mode()(lambda: [module(*inputs).numpy()])


def torch_has_cuda() -> bool:
    try:
        import torch
    except ImportError:
        return False
    return torch.cuda.is_available()


@dataclass(frozen=True)
class CuBlas:
    """`repeats` products in one CUDA graph, which spreads a call's cost as IREE's repeats do."""

    device_index: int
    repeats: int

    def prepare(self, workload: OperationWorkload) -> Callable[[], object]:
        import torch

        operation, settings = workload.operation, torch.backends.cuda.matmul
        settings.allow_tf32 = False
        settings.allow_fp16_reduced_precision_reduction = False
        settings.allow_bf16_reduced_precision_reduction = False
        torch.cuda.set_device(self.device_index)
        types = {
            "f64": torch.float64,
            "f32": torch.float32,
            "f16": torch.float16,
            "bf16": torch.bfloat16,
        }
        lhs, rhs = (
            torch.from_numpy(array.astype("float64")).to("cuda", types[operation.input_type])
            for array in workload.inputs()
        )
        lhs = lhs.mT if operation.lhs_transposed else lhs
        rhs = rhs.mT if operation.rhs_transposed else rhs
        multiply = torch.bmm if operation.batched else torch.mm
        if operation.result_type != operation.input_type:
            multiply = partial(multiply, out_dtype=types[operation.result_type])
        multiply(lhs, rhs)  # cuBLAS cannot start up inside a capture.
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for _ in range(self.repeats):
                multiply(lhs, rhs)

        def replay(_keep_alive: object = (lhs, rhs)) -> None:
            graph.replay()
            torch.cuda.synchronize()

        return replay


def peak_program(operation: Operation, target: Target) -> tuple[Program, int]:
    """A kernel of independent f32 FMAs that touch no memory, and its FLOP count."""
    lanes = target.vector_bytes // 4
    vector, memref = f"vector<{lanes}xf32>", f"memref<{lanes * _PEAK_SUMS * target.threads}xf32>"
    sums = range(_PEAK_SUMS)
    types = ", ".join([vector] * _PEAK_SUMS)
    result = memref.replace("memref", "tensor")
    lhs, rhs = (
        tensor_type(shape, operation.input_type)
        for shape in (operation.lhs_shape, operation.rhs_shape)
    )

    def each(line: str, separator: str = "\n") -> str:
        return separator.join(line.replace("#", str(index)) for index in sums)

    mlir = f"""
    stream.executable private @peak {{
      stream.executable.export public @peak workgroups() -> (index, index, index) {{
        %count = arith.constant {target.threads} : index
        %one = arith.constant 1 : index
        stream.return %count, %one, %one : index, index, index
      }}
      builtin.module {{
        func.func @peak(%binding: !stream.binding) {{
          %zero = arith.constant 0 : index
          %one = arith.constant 1 : index
          %lanes = arith.constant {lanes} : index
          %steps = arith.constant {_PEAK_STEPS} : index
          %out = stream.binding.subspan %binding[%zero] : !stream.binding -> {memref}
          %id = stream.dispatch.workgroup.id[0] : index
          %id32 = arith.index_cast %id : index to i32
          %seed = arith.sitofp %id32 : i32 to f32
          %x = vector.broadcast %seed : f32 to {vector}
          {each(f"%start# = arith.constant dense<#.5> : {vector}")}
          {each("%end#", ", ")} = scf.for %step = %zero to %steps step %one
              iter_args({each("%sum# = %start#", ", ")}) -> ({types}) {{
            {each(f"%next# = vector.fma %x, %x, %sum# : {vector}")}
            scf.yield {each("%next#", ", ")} : {types}
          }}
          {each(f"%at# = affine.apply affine_map<(w) -> ((w * {_PEAK_SUMS} + #) * {lanes})>(%id)")}
          {each(f"vector.store %end#, %out[%at#] : {memref}, {vector}")}
          return
        }}
      }}
    }}
    func.func @main(%lhs: {lhs}, %rhs: {rhs}) -> {result} {{
      %result = flow.dispatch @peak::@peak() : () -> {result}
      return %result : {result}
    }}"""
    flops = 2 * lanes * _PEAK_SUMS * _PEAK_STEPS * target.threads
    return Program(mlir, "main", tuple(CpuBackend().target_flags(target))), flops
