"""English speech to text with Whisper-tiny's stock ONNX files: an encoder and a merged decoder.

    espeak-ng -w speech.wav "The quick brown fox jumps over the lazy dog."
    python examples/transcribe_speech.py speech.wav

Needs: pip install transformers
"""

import argparse
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from transformers import WhisperProcessor

import profiler

RATE, SECONDS, MOST_TOKENS = 16_000, 30, 448
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
# The files also return their attention weights, which would keep attention from being one kernel.
BUILDS = {
    "encoder_model": {
        "dims": {"batch_size": 1, "feature_size": 80, "encoder_sequence_length": 3000},
        "outputs": ["last_hidden_state"],
    },
    "decoder_model_merged": {
        "dims": {
            "batch_size": 1,
            "decoder_sequence_length": (1, len(PROMPT)),
            "past_decoder_sequence_length": (0, MOST_TOKENS - 1),
            "encoder_sequence_length / 2": 1500,
            "encoder_sequence_length_out": 1500,
        },
        "outputs": ["logits", "present*"],
        "last_logits": True,
    },
}


def downloaded(name: str) -> Path:
    return Path(hf_hub_download("Xenova/whisper-tiny", f"onnx/{name}.onnx"))


def built(source: Path, folder: Path, **options: Any) -> profiler.LoadedModel:
    folder = folder / source.stem
    if not (folder / "model.vmfb").exists():
        profiler.tune_model(
            source, output_dir=folder, device="cpu", **BUILDS[source.stem], **options
        )
    return profiler.load(folder)


def read_speech(path: Path) -> np.ndarray:
    """Read a WAV file of 16-bit samples as one channel at Whisper's rate."""
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path} does not have samples of 16 bits.")
        frames = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        samples, rate = frames.reshape(-1, file.getnchannels()).mean(1), file.getframerate()
    resampled = np.fft.irfft(np.fft.rfft(samples), round(len(samples) * RATE / rate))
    return (resampled * RATE / rate / 2**15).astype(np.float32)


def decoded(step: Callable[[list[int]], np.ndarray], processor: WhisperProcessor) -> str:
    """Take the likeliest token until the end. `step` gives the logits that follow new tokens."""
    tokenizer, tokens = processor.tokenizer, []
    given, end = tokenizer.convert_tokens_to_ids(PROMPT), tokenizer.eos_token_id
    while len(tokens) < MOST_TOKENS - len(PROMPT):
        given = [int(step(given)[0, -1, : end + 1].argmax())]  # Later ones are not text.
        if given == [end]:
            break
        tokens += given
    return tokenizer.decode(tokens)


def transcribe(
    encoder: profiler.LoadedModel,
    decoder: profiler.LoadedModel,
    features: np.ndarray,
    processor: WhisperProcessor,
) -> str:
    feed, session = {"encoder_hidden_states": encoder(features)}, decoder.session()
    return decoded(lambda ids: session.run({"input_ids": [ids], **feed})["logits"], processor)


def features_of(samples: np.ndarray, processor: WhisperProcessor) -> np.ndarray:
    return processor(samples, sampling_rate=RATE, return_tensors="np").input_features


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a WAV file")
    parser.add_argument("--folder", type=Path, default=Path("whisper"), help="keeps the builds")
    options = parser.parse_args()
    samples = read_speech(options.speech)
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    encoder, decoder = (built(downloaded(name), options.folder) for name in BUILDS)
    for start in range(0, len(samples), RATE * SECONDS):
        features = features_of(samples[start : start + RATE * SECONDS], processor)
        print(transcribe(encoder, decoder, features, processor).strip())


if __name__ == "__main__":
    main()
