"""Greedy generation from ONNX Runtime GenAI's stock export, with one build and a session.

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
        -p int4 -e cpu -o smollm2 --extra_options hf_token=false
    python examples/generate_text.py smollm2 "The capital of France is"

A folder from `optimum-cli export onnx --task text-generation-with-past` works too.

Needs: pip install tokenizers, and onnxruntime-genai and transformers for the export
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

import profiler

LONGEST_CALL, LONGEST_TEXT = 256, 1024


def generate(model: profiler.LoadedModel, prompt: list[int], count: int) -> Iterator[int]:
    session = model.session()
    for start in range(0, len(prompt), LONGEST_CALL):
        outputs = session.run({"input_ids": [prompt[start : start + LONGEST_CALL]]})
    for _ in range(count):
        yield (token := int(outputs["logits"][0, -1].argmax()))
        outputs = session.run({"input_ids": [[token]]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="a folder with model.onnx and tokenizer.json")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--folder", type=Path, default=Path("text_model"), help="keeps the build")
    options = parser.parse_args()
    if not (options.folder / "model.vmfb").exists():
        profiler.tune_model(
            options.export / "model.onnx",
            dims={
                "batch_size": 1,
                "sequence_length": (1, LONGEST_CALL),
                "past_sequence_length": (0, LONGEST_TEXT - LONGEST_CALL),
            },
            last_logits=True,
            device="cpu",
            output_dir=options.folder,
        )
    tokenizer = Tokenizer.from_file(str(options.export / "tokenizer.json"))
    prompt = tokenizer.encode(options.prompt).ids
    tokens = list(generate(profiler.load(options.folder), prompt, options.tokens))
    print(tokenizer.decode(prompt + tokens))


if __name__ == "__main__":
    main()
