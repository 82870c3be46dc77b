"""Sentence embeddings for requests of any size, from one build of MiniLM.

Each line of the input is a JSON list of texts, and each line of the output their embeddings:

    echo '["A cat sat.", "It is raining."]' | python examples/embedding_service.py

Needs: pip install huggingface_hub tokenizers
"""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import profiler

NAME, FOLDER = "Xenova/all-MiniLM-L6-v2", Path("minilm")
LARGEST_BATCH, LONGEST_TEXT = 8, 512


def embed(model: profiler.LoadedModel, tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    encoded = tokenizer.encode_batch(texts)
    ids, mask = np.array([e.ids for e in encoded]), np.array([e.attention_mask for e in encoded])
    states = model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    totals = (states * mask[..., None]).sum(1)
    return totals / np.linalg.norm(totals, axis=1, keepdims=True)


def main() -> None:
    if not (FOLDER / "model.vmfb").exists():
        dims = {"batch_size": (1, LARGEST_BATCH), "sequence_length": (1, LONGEST_TEXT)}
        path = hf_hub_download(NAME, "onnx/model.onnx")
        # With a budget, it searches, and checks the build against ONNX Runtime.
        profiler.tune_model(path, dims=dims, budget=0, device="cpu", output_dir=FOLDER)
    model = profiler.load(FOLDER)
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.enable_truncation(LONGEST_TEXT)
    tokenizer.enable_padding()  # Each batch is padded to its longest text.
    for texts in map(json.loads, sys.stdin):
        batches = (texts[at : at + LARGEST_BATCH] for at in range(0, len(texts), LARGEST_BATCH))
        print(
            json.dumps([row.tolist() for each in batches for row in embed(model, tokenizer, each)]),
            flush=True,
        )


if __name__ == "__main__":
    main()
