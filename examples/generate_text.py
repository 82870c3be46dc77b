"""Greedy generation with SmolLM2, from one build that does the prefill and every decode step.

    python examples/generate_text.py "The capital of France is" [--budget=180]

Needs: pip install onnxscript transformers
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from language_model import NAME, Decoder
from transformers import AutoTokenizer

import profiler

LONGEST_PROMPT, NEW_TOKENS = 64, 64


def generate(step, prompt: list[int]) -> list[int]:
    tokens, given = [], prompt
    for _ in range(NEW_TOKENS):
        given = [int(step(np.array([given]))[0, -1].argmax())]
        tokens += given
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--budget", type=float, default=0)
    parser.add_argument("--folder", type=Path, default=Path("smollm2"))
    options = parser.parse_args()
    decoder, tokenizer, folder = Decoder(), AutoTokenizer.from_pretrained(NAME), options.folder
    if not (folder / "model.vmfb").exists():
        folder.mkdir(exist_ok=True)
        decoder.export_onnx(str(folder / "model.onnx"))
        dims = {"tokens": (1, LONGEST_PROMPT), "past": (0, LONGEST_PROMPT + NEW_TOKENS - 1)}
        profiler.tune_model(
            folder / "model.onnx",
            dims=dims,
            budget=options.budget,
            device="cpu",
            cache_in_place=True,
            output_dir=folder,
        )
    prompt = tokenizer(options.prompt).input_ids[-LONGEST_PROMPT:]
    session = profiler.load(folder).session()
    tokens = generate(lambda ids: session.run({"input_ids": ids})["logits"], prompt)
    print(options.prompt + tokenizer.decode(tokens))
    cache = decoder.empty_cache()

    @torch.no_grad()
    def eager_step(ids: np.ndarray) -> torch.Tensor:
        logits, *cache[:] = decoder(torch.from_numpy(ids), cache)
        return logits

    eager = generate(eager_step, prompt)
    print(
        f"\nAfter {len(prompt)} tokens, PyTorch gives "
        f"{'the same' if tokens == eager else 'other'} tokens."
    )


if __name__ == "__main__":
    main()
