"""Models that are tuned within an error bound, against the peers at their default settings.

The command gets one set of real inputs. The errors and the task figures are from another, which it
never saw, and are against ONNX Runtime.

Needs what models.py does, espeak-ng, and: pip install scikit-image scikit-learn
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import real_inputs
import subjects
import torch
import transformers
from rivals import Loaded, OnnxRuntime, OpenVino
from subjects import Inputs, Subject

from profiler.backends.registry import resolve_target, runtime_for
from profiler.measure.runner import Runner
from profiler.measure.timer import race
from profiler.measure.timing import Timing
from profiler.models.samples import ModelWorkload, read_npz

_COMMAND = Path(sys.executable).with_name("dispatch-profiler")
_WHISPER = "openai/whisper-tiny"
Outputs = Sequence[np.ndarray]
"""The first output of each sample."""


def top_1(ours: Outputs, theirs: Outputs, samples: Sequence[Inputs]) -> str:
    same = np.argmax(ours, -1) == np.argmax(theirs, -1)
    return f"top-1 agrees on {same.sum()} of {same.size}"


def pair_ranks(ours: Outputs, theirs: Outputs, samples: Sequence[Inputs]) -> str:
    def ranks(outputs: Outputs) -> np.ndarray:
        pooled = [s["attention_mask"][0] @ o[0] for o, s in zip(outputs, samples, strict=True)]
        units = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
        return (units @ units.T)[np.triu_indices(len(units), 1)].argsort().argsort()

    return f"rank correlation of pairs {np.corrcoef(ranks(ours), ranks(theirs))[0, 1]:.4f}"


def next_tokens(ours: Outputs, theirs: Outputs, samples: Sequence[Inputs]) -> str:
    """Whisper's decoder follows the transcript that it makes from the reference's encoding."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(_WHISPER)
    prompt = transformers.WhisperTokenizer.from_pretrained(_WHISPER, language="en").prefix_tokens
    torch.set_num_threads(1)
    same = []
    for own, wanted in list(zip(ours, theirs, strict=True))[:8]:
        own, wanted = (
            transformers.modeling_outputs.BaseModelOutput(torch.tensor(each))
            for each in (own, wanted)
        )
        text = model.generate(encoder_outputs=wanted, language="en", max_new_tokens=40)
        tokens = torch.cat([torch.tensor([prompt]), text], 1)
        with torch.no_grad():
            picks = [
                model(encoder_outputs=each, decoder_input_ids=tokens).logits.argmax(-1)
                for each in (own, wanted)
            ]
        same += (picks[0] == picks[1])[0, len(prompt) - 1 :].tolist()
    return f"the next token agrees on {sum(same)} of {len(same)}"


def decoder_steps(model: Path) -> real_inputs.Sets:
    texts = real_inputs.texts("HuggingFaceTB/SmolLM2-135M-Instruct", 128)
    first, second = ([subjects.step_after(model, s["x"], 127) for s in half[:8]] for half in texts)
    return first, second


def _imagenet(model: Path, size: tuple[int, int] = (224, 224)) -> real_inputs.Sets:
    return real_inputs.photographs((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), size)


@dataclass(frozen=True)
class Task:
    subject: Callable[[Path], Subject]
    samples: Callable[[Path], real_inputs.Sets]
    """It gets the model's file."""
    figure: Callable[[Outputs, Outputs, Sequence[Inputs]], str]


TASKS = {
    "minilm": Task(
        subjects.minilm, lambda _: real_inputs.sentences("Xenova/all-MiniLM-L6-v2", 128), pair_ranks
    ),
    "resnet18": Task(subjects.resnet18, _imagenet, top_1),
    "resnet50": Task(subjects.resnet50, _imagenet, top_1),
    "mobilenet": Task(subjects.mobilenet, _imagenet, top_1),
    "detr": Task(subjects.detr, partial(_imagenet, size=(640, 480)), top_1),
    "vit": Task(subjects.vit, lambda _: real_inputs.photographs((0.5,) * 3, (0.5,) * 3), top_1),
    "whisper": Task(subjects.whisper, lambda _: real_inputs.speech(_WHISPER), next_tokens),
    "distilgpt2": Task(
        subjects.distilgpt2, lambda _: real_inputs.texts("distilbert/distilgpt2", 128), top_1
    ),
    "smollm2": Task(subjects.smollm2, decoder_steps, top_1),
}
_BY_DEFAULT = ("minilm", "resnet18", "vit", "whisper")


def sample_folders(name: str, model: Path, parent: Path) -> list[Path]:
    folders = [parent / f"{name}_{use}" for use in ("samples", "unseen")]
    if not folders[-1].exists():
        for folder, samples in zip(folders, TASKS[name].samples(model), strict=True):
            folder.mkdir(exist_ok=True)
            for number, sample in enumerate(samples):
                np.savez(folder / f"{number:02}.npz", **sample)
    return folders


def build(model: Path, samples: Path, folder: Path, options: argparse.Namespace) -> dict:
    """Return the command's result. One that is there already is kept."""
    if not (folder / "result.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        flags = [f"--precision={options.precision}", f"--threads={options.threads}"]
        if options.precision == "auto":
            flags += [f"--max-error={options.max_error}"]
        flags += [f"--budget={options.budget}"] if options.budget else []
        words = [_COMMAND, "tune-model", model, f"--inputs={samples}", "--device=cpu", "--json"]
        done = subprocess.run([*words, *flags], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        (folder / "result.json").write_text(done.stdout)
    return json.loads((folder / "result.json").read_text())


def first_outputs(rival: Loaded | OnnxRuntime | OpenVino, samples: Sequence[Inputs]) -> Outputs:
    """A rival is prepared once, on arrays that are then overwritten with each sample."""
    arrays = [each.copy() for each in samples[0].values()]
    call, outputs = rival.prepare(ModelWorkload([arrays])), []
    for sample in samples:
        for array, given in zip(arrays, sample.values(), strict=True):
            array[...] = given
        found = call()
        outputs.append(np.array(found[0] if isinstance(rival, OpenVino) else next(iter(found))))
    return outputs


def mean_error(ours: Outputs, theirs: Outputs) -> float:
    pairs = zip(ours, theirs, strict=True)
    return float(np.mean([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def measure(name: str, models: Path, folder: Path, options: argparse.Namespace) -> float:
    """Print a row, and return the speed-up over the faster peer."""
    model, threads = TASKS[name].subject(models).path, options.threads
    given, unseen = sample_folders(name, model, models)
    result = build(model, given, folder, options)
    samples = [read_npz(path) for path in sorted(unseen.iterdir())]
    rivals = {
        "ours": Loaded(folder / "tuned_model"),
        "ort": OnnxRuntime(model, threads),
        "openvino": OpenVino(model, threads, is_f32=False),
    }
    outputs = {key: first_outputs(rival, samples) for key, rival in rivals.items()}
    timings = {key: Timing(rival) for key, rival in rivals.items()}
    with Runner(runtime_for(resolve_target("cpu", threads=threads), None)) as runner:
        runner.use(ModelWorkload([list(samples[0].values())]))
        race(runner, list(timings.values()), options.rounds)
    gain = min(timings["ours"].speedup_over(timings[peer]).ratio for peer in ("ort", "openvino"))
    parts = result["precision"]["parts"]
    cells = [name, *(f"{each.seconds * 1e3:.2f}" for each in timings.values()), f"{gain:.2f}"]
    cells += [f"{mean_error(outputs[key], outputs['ort']):.3g}" for key in ("ours", "openvino")]
    cells += [f"{sum(part['precision'] != 'f32' for part in parts)} of {len(parts)}"]
    cells += [TASKS[name].figure(outputs["ours"], outputs["ort"], samples)]
    print(f"| {' | '.join(cells)} | {result['seconds']:.0f} |", flush=True)
    return gain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of: {', '.join(TASKS)}")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--max-error", type=float, default=0.03)
    parser.add_argument("--budget", type=float, default=180, help="0 searches for no kernels")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--models-dir", type=Path, help="keep the models and samples here")
    parser.add_argument("--builds-dir", type=Path, help="keep the builds here, and reuse them")
    options, gains = parser.parse_args(), []
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    header = ["Model", "Ours (ms)", "ONNX Runtime", "OpenVINO", "× faster peer", "Our error"]
    header += ["OpenVINO's", "Parts narrowed", "Task", "Build (s)"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for name in options.models or _BY_DEFAULT:
        with tempfile.TemporaryDirectory() as scratch:
            models = Path(options.models_dir or scratch).absolute()
            label = f"{name}_{options.precision}_{options.threads}"
            gains.append(measure(name, models, Path(options.builds_dir or scratch, label), options))
    print(f"\nGeometric mean {geometric_mean(gains):.3f}×, lowest {min(gains):.2f}×.")


if __name__ == "__main__":
    main()
