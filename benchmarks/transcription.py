"""Whisper-tiny's stock files, from features to text, against ONNX Runtime in alternating turns.

Needs: pip install transformers, and espeak-ng
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime
from transformers import WhisperProcessor

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import transcribe_speech as example

_TEXT = (
    "The weather will be cold and clear in the morning, with rain in the afternoon. "
    "Please remember to take a coat when you leave the house, and close the windows."
)
_PAUSE_SECONDS = 0.2  # A rival's idle threads spin for a while.


def in_onnx_runtime(sessions: list, features: np.ndarray, processor: WhisperProcessor) -> str:
    encoder, decoder = sessions
    feed = {
        "encoder_hidden_states": encoder.run(["last_hidden_state"], {"input_features": features})[0]
    }
    pasts = [each.name for each in decoder.get_inputs() if each.name.startswith("past")]
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]
    feed |= {name: np.zeros((1, 6, 0, 64), np.float32) for name in pasts}

    def step(ids: list[int]) -> np.ndarray:
        has_past = feed[pasts[0]].size > 0
        given = {"input_ids": np.array([ids]), "use_cache_branch": np.array([has_past])}
        logits, *presents = decoder.run(wanted, feed | given)
        feed.update((name, new) for name, new in zip(pasts, presents, strict=True) if new.size)
        return logits

    return example.decoded(step, processor)


def race(
    sources: list[Path], features: np.ndarray, threads: int, builds: Path, rounds: int
) -> None:
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    ours = [example.built(each, builds / f"whisper_{threads}", threads=threads) for each in sources]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    theirs = [onnxruntime.InferenceSession(each, settings) for each in sources]
    rivals = (
        partial(example.transcribe, *ours, features, processor),
        partial(in_onnx_runtime, theirs, features, processor),
    )
    texts, seconds = [rival() for rival in rivals], ([], [])
    if texts[0] != texts[1]:
        raise SystemExit(f"the transcripts differ: {texts}")
    for _ in range(rounds):
        for rival, samples in zip(rivals, seconds, strict=True):
            time.sleep(_PAUSE_SECONDS)
            start = time.perf_counter()
            rival()
            samples.append(time.perf_counter() - start)
    own, other = map(median, seconds)
    print(f"| {threads} | {own * 1e3:.0f} | {other * 1e3:.0f} | {other / own:.2f} |{texts[0]} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--models-dir", type=Path, help="has whisper-tiny/*.onnx; else download")
    parser.add_argument("--builds-dir", type=Path, help="keep the builds here, and reuse them")
    options = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    sources = [
        options.models_dir / f"whisper-tiny/{name}.onnx"
        if options.models_dir
        else example.downloaded(name)
        for name in example.BUILDS
    ]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["espeak-ng", "-w", speech := Path(scratch, "a.wav"), _TEXT], check=True)
        processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
        features = example.features_of(example.read_speech(speech), processor)
        print("| Threads | Ours (ms) | ONNX Runtime | × | Transcript |\n|---|---|---|---|---|")
        for threads in options.threads:
            race(sources, features, threads, options.builds_dir or Path(scratch), options.rounds)


if __name__ == "__main__":
    main()
