"""A language model through a session, against llama.cpp and ONNX Runtime GenAI.

--models-dir has GenAI's export as genai-int4/, and the same model as smollm2-q4_0.gguf.
docs/language-models.md says how to make both, and how to build llama-bench.

Needs: pip install onnxruntime-genai
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

import profiler
from profiler.core.files import Workspace
from profiler.executors.local import RunOptions
from profiler.executors.options import ExecutorOptions
from profiler.workflows.ceilings import measure_ceilings

PROMPTS, DEPTHS, STEPS = (128, 512), (16, 512, 2000, 4000), 32
CASES = [*((count, 0) for count in PROMPTS), *((0, depth) for depth in DEPTHS)]
"""A case is a prompt's length, or else the tokens that come before the timed steps."""
_LONGEST, _PAUSE_SECONDS = 4096, 0.1
_TOKENS = np.random.default_rng(0).integers(100, 20_000, _LONGEST).tolist()


class Ours:
    def __init__(self, folder: Path) -> None:
        self._session = profiler.load(folder).session()

    def go_to(self, length: int) -> None:
        self._session.rewind(min(length, self._session.length))
        for start in range(self._session.length, length, max(PROMPTS)):
            self.prompt(_TOKENS[start : min(length, start + max(PROMPTS))])

    def prompt(self, tokens: list[int]) -> None:
        self._token = int(self._session.run({"input_ids": [tokens]})["logits"].argmax())

    def step(self) -> None:
        self.prompt([self._token])


class GenAi:
    def __init__(self, folder: Path, threads: int) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime_genai as genai

        config, threading = genai.Config(str(folder)), {"intra_op_num_threads": threads}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": threading}}}))
        self._model = genai.Model(config)
        settings = genai.GeneratorParams(self._model)
        settings.set_search_options(max_length=_LONGEST, min_length=_LONGEST)
        self._generator, self._length = genai.Generator(self._model, settings), 0

    def go_to(self, length: int) -> None:
        """It runs the model on a token when the next is asked for, so one is left pending."""
        kept = max(0, min(length - 1, self._length))
        self._generator.rewind_to(kept)
        for start in range(kept, length, max(PROMPTS)):
            self.prompt(_TOKENS[start : min(length, start + max(PROMPTS))])
        if length:
            self.step()
        self._length = length

    def prompt(self, tokens: list[int]) -> None:
        self._generator.append_tokens(tokens)

    def step(self) -> None:
        self._generator.generate_next_token()


def timed(rival: Ours | GenAi, prompt: int, depth: int) -> float:
    """Return the seconds of a prompt, or of one step."""
    time.sleep(_PAUSE_SECONDS)  # The other rival's idle threads spin for a while.
    rival.go_to(depth)
    calls: list[Callable[[], None]] = [lambda: rival.prompt(_TOKENS[:prompt])]
    calls = calls if prompt else [rival.step] * STEPS
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) / len(calls)


def llama_cpp(options: argparse.Namespace, threads: int, prompt: int, depth: int) -> float:
    """Return the median of the better of its flash attention on and off."""
    words = [options.llama_bench, "-m", options.models_dir / "smollm2-q4_0.gguf", "-t", threads]
    words += ["-p", prompt, "-n", 0 if prompt else STEPS, "-d", depth, "-fa", "0,1"]
    words += ["-r", options.rounds, "-o", "json"]
    rows = json.loads(subprocess.run(list(map(str, words)), capture_output=True, check=True).stdout)
    return min(median(row["samples_ns"]) for row in rows) / 1e9 / (1 if prompt else STEPS)


def bandwidth(folder: Path, threads: int) -> float:
    """Return the bytes a second that this many threads read from memory."""
    executor = ExecutorOptions(Workspace(folder), {"device": "cpu", "threads": threads}).open()
    with executor.session(RunOptions("benchmark")) as session:
        return measure_ceilings(session)[1].gflops * 1e9


def bytes_of_a_step(export: Path, depth: int, precision: str) -> int:
    """Count the export's weights, and the cache."""
    decoder = json.loads((export / "genai_config.json").read_text())["model"]["decoder"]
    sizes = decoder["num_hidden_layers"] * decoder["num_key_value_heads"] * decoder["head_size"]
    cache = 2 * sizes * (depth + STEPS // 2) * (4 if precision == "exact" else 2)
    return (export / "model.onnx.data").stat().st_size + cache


def measure(options: argparse.Namespace, threads: int, builds: Path) -> None:
    export, folder = options.models_dir / "genai-int4", builds / f"{options.precision}_{threads}"
    if not (folder / "model.vmfb").exists():
        dims = {"batch_size": 1, "sequence_length": (1, max(PROMPTS))}
        dims |= {"past_sequence_length": (0, _LONGEST - 1), "total_sequence_length": (1, _LONGEST)}
        where = {"output_dir": folder, "generated_dir": builds, "device": "cpu", "threads": threads}
        source = export / "model.onnx"
        how = {"last_logits": True, "budget": options.budget, "precision": options.precision}
        profiler.tune_model(source, dims=dims, **how, **where)
    rivals, most, gains = (Ours(folder), GenAi(export, threads)), bandwidth(builds, threads), []
    for prompt, depth in CASES:
        rounds = [
            [timed(each, prompt, depth) for each in rivals] for _ in range(options.rounds + 1)
        ]
        ours, genai = np.median(rounds[1:], 0)
        llama = llama_cpp(options, threads, prompt, depth)
        gains.append(llama / ours)
        cells = [threads, f"A prompt of {prompt}" if prompt else f"A step after {depth:,}"]
        cells += [f"{seconds * 1e3:.2f}" for seconds in (ours, llama, genai)]
        cells += [f"{llama / ours:.2f}", f"{genai / ours:.2f}"]
        share = bytes_of_a_step(export, depth, options.precision) / ours / most
        cells.append("" if prompt else f"{share:.0%}")
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    mean = geometric_mean(gains)
    print(f"| {threads} | Geometric mean | | | | {mean:.2f} | | of {most / 1e9:.1f} GB/s |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models-dir", type=Path, required=True)
    parser.add_argument("--llama-bench", type=Path, required=True)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", default="bf16", help="bf16 halves the cache; or exact")
    parser.add_argument("--budget", type=float, help="as for tune-model; 0 builds soonest")
    parser.add_argument("--builds-dir", type=Path, help="keep the builds here, and reuse them")
    options = parser.parse_args()
    header = ["Threads", "Call", "Ours (ms)", "llama.cpp", "GenAI", "× llama.cpp", "× GenAI"]
    print(f"| {' | '.join(header)} | Of bandwidth |\n|{'---|' * (len(header) + 1)}")
    with tempfile.TemporaryDirectory() as scratch:
        for threads in options.threads:
            measure(options, threads, options.builds_dir or Path(scratch))


if __name__ == "__main__":
    main()
