"""Whether a stock export's session follows ONNX Runtime and PyTorch over a long generation.

Both are fed the tokens that our build chooses, so that every step can be compared.

Needs: pip install transformers
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

import profiler

_PROMPT = "Once upon a time, in a small village by the sea, there lived"


def generated(model: profiler.LoadedModel, prompt: list[int], count: int) -> np.ndarray:
    """Return the logits of each step."""
    session, logits, given = model.session(), [], prompt
    for _ in range(count):
        logits.append(session.run({"input_ids": [given]})["logits"][0, -1].copy())
        given = [int(logits[-1].argmax())]
    return np.array(logits)


def in_onnx_runtime(path: Path, model: profiler.LoadedModel, calls: list[list[int]]) -> np.ndarray:
    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session, logits, length = onnxruntime.InferenceSession(path, settings), [], 0
    cache = {
        each.name: np.zeros(
            [0 if isinstance(size, str) else size for size in each.shape], each.dtype
        )
        for each in model.inputs
        if each.name.startswith("past")
    }
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
    for tokens in calls:
        positions = np.arange(length, length := length + len(tokens))
        feed = {"input_ids": np.array([tokens]), "position_ids": positions[None], **cache}
        feed["attention_mask"] = np.ones((1, length), np.int64)
        own, *presents = session.run(wanted, {each.name: feed[each.name] for each in model.inputs})
        cache = dict(zip(cache, presents, strict=True))
        logits.append(own[0, -1])
    return np.array(logits)


def in_pytorch(name: str, tokens: list[int], count: int) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, -count:].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="a folder with model.onnx and tokenizer.json")
    parser.add_argument("--pytorch", metavar="NAME", help="the model that it was exported from")
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--build", type=Path, help="an output folder; made if it is not there")
    options = parser.parse_args()
    path, count = options.export / "model.onnx", options.tokens
    prompt = Tokenizer.from_file(str(options.export / "tokenizer.json")).encode(_PROMPT).ids
    with tempfile.TemporaryDirectory() as scratch:
        if not ((folder := options.build or Path(scratch)) / "model.vmfb").exists():
            dims = {"batch_size": 1, "sequence_length": (1, 32)}
            dims["past_sequence_length"] = 0, len(prompt) + count
            where = {"device": "cpu", "output_dir": folder, "generated_dir": scratch}
            result = profiler.tune_model(path, dims=dims, last_logits=True, **where)
            print(
                f"The {result.winner} build took {result.seconds:.0f} s.", *result.problems.values()
            )
        model = profiler.load(folder)
    ours = generated(model, prompt, count)
    tokens = ours.argmax(1).tolist()[:-1]
    others = {"ONNX Runtime": in_onnx_runtime(path, model, [prompt, *([each] for each in tokens)])}
    if options.pytorch:
        others["PyTorch"] = in_pytorch(options.pytorch, prompt + tokens, count)
    for name, theirs in others.items():
        errors = abs(ours - theirs).max(1) / abs(theirs).max(1)
        print(
            f"{name}: the same token at {(ours.argmax(1) == theirs.argmax(1)).sum()} of {count} "
            f"steps. Logits differ by {np.median(errors):.1e} of the largest at the median step, "
            f"and {errors.max():.1e} at the worst."
        )


if __name__ == "__main__":
    main()
