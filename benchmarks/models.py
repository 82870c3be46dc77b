"""Tuned models against IREE's stock modes, ONNX Runtime and PyTorch eager, on one thread.

Each model is tuned by the command, with an empty store. What that wrote is then checked against
the model's own framework, and raced against all the others in the same interleaved rounds.
Needs: pip install onnxruntime onnxscript transformers safetensors
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch
from cnns import ResNet18
from huggingface_hub import hf_hub_download
from rivals import OnnxRuntime, TorchEager
from safetensors.torch import load_file

from profiler.backends.registry import backend_of, resolve_target, runtime_for
from profiler.measure.kernel import Kernel
from profiler.measure.runner import Runner
from profiler.measure.statistics import speedup
from profiler.measure.timer import race
from profiler.measure.timing import Timing
from profiler.models.model import file_program, import_model
from profiler.models.samples import ArrayWorkload
from profiler.models.signature import Sizes
from profiler.toolchain.compiler import CompileOptions, Compiler

CPU = resolve_target("cpu")
RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Subject:
    model: Path
    onnx: Path
    inputs: list[np.ndarray]
    dims: dict[str, int]
    eager: Callable[[], torch.nn.Module] | None = None


def resnet18() -> torch.nn.Module:
    model = ResNet18().eval()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


def distilgpt2() -> torch.nn.Module:
    from transformers import AutoModelForCausalLM

    class Prefill(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

        def forward(self, input_ids):
            return self.model(input_ids, use_cache=False).logits

    return Prefill().eval()


def from_torch(build: Callable[[], torch.nn.Module], array: np.ndarray, folder: Path) -> Subject:
    module, example = build(), (torch.from_numpy(array),)
    torch.export.save(torch.export.export(module, example), folder / "model.pt2")
    torch.onnx.export(module, example, folder / "model.onnx", verbose=False)
    return Subject(folder / "model.pt2", folder / "model.onnx", [array], {}, build)


def subject_of(name: str, folder: Path) -> Subject:
    import models  # This file, under a name that the worker can import.

    if name == "resnet18":
        image = RANDOM.standard_normal((1, 3, 224, 224), np.float32)
        return from_torch(models.resnet18, image, folder)
    if name == "distilgpt2":
        return from_torch(models.distilgpt2, RANDOM.integers(50257, size=(1, 128)), folder)
    path = Path(shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder))
    tokens = RANDOM.integers(30522, size=(1, 128))
    inputs = [tokens, np.ones_like(tokens), np.zeros_like(tokens)]
    return Subject(path, path, inputs, {"batch_size": 1, "sequence_length": 128})


def tune(subject: Subject, folder: Path, budget: float) -> None:
    """Run the command, and watch the memory of its own process and of its Python helpers."""
    command = [Path(sys.executable).with_name("dispatch-profiler"), "tune-model", subject.model]
    command += [f"--dim={name}={size}" for name, size in subject.dims.items()]
    command += ["--device=cpu", "--threads=1", f"--budget={budget}", "--output-dir=out"]
    started, own, helper = time.monotonic(), 0, 0
    process = psutil.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            own = int(status.split("VmHWM:")[1].split()[0]) << 10
            children = [c for c in process.children(recursive=True) if "python" in c.name()]
            helper = max([helper, *(child.memory_info().rss for child in children)])
        time.sleep(0.5)
    if process.returncode:
        raise SystemExit(f"tune-model exited with {process.returncode}")
    print(
        f"{time.monotonic() - started:.0f} s. Model {subject.model.stat().st_size >> 20} MiB, "
        f"peak memory {own >> 20} MiB, largest helper {helper >> 20} MiB."
    )


def side_by_side(subject: Subject, folder: Path, rounds: int) -> None:
    backend = backend_of(CPU)
    compiler = Compiler(folder / "stock", CPU, CompileOptions()).for_models()
    source = import_model(subject.model, folder, Sizes(subject.dims), None).path
    modes = backend.stock_flags(CPU)
    builds = compiler.build([file_program(source, backend.model_flags(f)) for f in modes.values()])
    kernels = {"tuned": Kernel(folder / "out" / "model.vmfb", "main")}
    for mode, build in zip(modes, builds, strict=True):
        if build.failure:
            print(f"{mode} does not compile: {build.reason}")
        else:
            kernels[mode] = Kernel(compiler.cache.path(build), "main")
    rivals = {"ONNX Runtime": OnnxRuntime(subject.onnx)}
    rivals |= {"PyTorch eager": TorchEager(subject.eager)} if subject.eager else {}
    expected = list(rivals.values())[-1].prepare(ArrayWorkload(subject.inputs))()
    timings = {name: Timing(rival) for name, rival in (kernels | rivals).items()}
    with Runner(runtime_for(CPU, None)) as runner:
        runner.use(ArrayWorkload(subject.inputs, expected, relative=1e-4))
        if problem := runner.verify(kernels["tuned"]):
            raise SystemExit(f"the tuned model is wrong: {problem}")
        race(runner, list(timings.values()), rounds)
    print(
        f"Outputs match {list(rivals)[-1]}.\n\n| Rival | ms | Tuned is faster by |\n|---|---|---|"
    )
    for name, timing in timings.items():
        gain = timing.error or speedup(timings["tuned"].samples, timing.samples)
        print(f"| {name} | {timing.seconds * 1e3:.1f} | {gain} |", flush=True)


def main() -> None:
    names = ["minilm", "resnet18", "distilgpt2"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of: {', '.join(names)}")
    parser.add_argument("--budget", type=float, default=240)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    for name in options.models or names:
        print(f"\n## {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            subject = subject_of(name, Path(folder))
            tune(subject, Path(folder), options.budget)
            side_by_side(subject, Path(folder), options.rounds)


if __name__ == "__main__":
    main()
