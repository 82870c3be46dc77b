"""Recurrent, speech and detection models for benchmarks/models.py.

Needs: espeak-ng, for the phonemes of the speech models
"""

import json
import subprocess
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from subjects import Subject
from torch import nn

_PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
_SENTENCES = {
    "a word": "Hello.",
    "a sentence": "The quick brown fox jumps over the lazy dog.",
}


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.ReLU())


class Recogniser(nn.Module):
    """A CRNN for lines of text: convolutions, and then two bidirectional LSTM layers."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(_layer(1, 32), nn.MaxPool2d(2), _layer(32, 64), nn.MaxPool2d(2)),
            *(_layer(64, 128), nn.MaxPool2d((2, 1)), _layer(128, 128), nn.MaxPool2d((2, 1))),
        )
        self.lstm = nn.LSTM(256, 256, 2, bidirectional=True)
        self.letters = nn.Linear(512, 97)

    def forward(self, x):
        columns = self.features(x).flatten(1, 2).permute(2, 0, 1)
        return self.letters(self.lstm(columns)[0])


class _Suppression(torch.autograd.Function):
    @staticmethod
    def forward(context, boxes, scores):
        return torch.zeros(1, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, boxes, scores):
        settings = (graph.op("Constant", value_t=torch.tensor([n])) for n in (100, 0.45, 0.5))
        return graph.op("NonMaxSuppression", boxes, scores, *settings, center_point_box_i=1)


class Detector(nn.Module):
    """It gives 20 classes' scores and a box at each of 1,600 cells, and then the boxes it keeps."""

    def __init__(self) -> None:
        super().__init__()
        widths = [(3, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 1)]
        self.layers = nn.Sequential(*(_layer(*each) for each in widths), nn.Conv2d(128, 24, 1))
        cells = torch.cartesian_prod(torch.arange(40.0), torch.arange(40.0))
        self.register_buffer("cells", torch.cat([cells, torch.ones(1600, 2)], 1))

    def forward(self, x):
        maps = self.layers(x).flatten(2)
        boxes = self.cells + 6 * maps[:, :4].transpose(1, 2).sigmoid()
        scores = (maps[:, 4:] - 1.1).sigmoid()
        kept = _Suppression.apply(boxes, scores)
        return boxes[0, kept[:, 2]], kept[:, 1]


def _traced(name: str, kind: type[nn.Module], x: np.ndarray, folder: Path, **options) -> Path:
    path = folder / f"{name}.onnx"
    if not path.exists():
        torch.manual_seed(0)
        example = (torch.from_numpy(x),)
        torch.onnx.export(kind().eval(), example, path, input_names=["x"], dynamo=False, **options)
    return path


def _image(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def recogniser(folder: Path) -> Subject:
    calls = {f"width {width}": {"x": _image(1, 1, 32, width)} for width in (100, 320)}
    axes = {"x": {3: "width"}}
    path = _traced("recogniser", Recogniser, _image(1, 1, 32, 100), folder, dynamic_axes=axes)
    return Subject(path, calls, {"width": "8..1024"})


def detector(folder: Path) -> Subject:
    x = _image(1, 3, 320, 320)
    return Subject(_traced("detector", Detector, x, folder), {"": {"x": x}})


def _phonemes(text: str) -> str:
    command = ["espeak-ng", "-q", "--ipa", "-v", "en-us", text]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() + "."


def piper(folder: Path) -> Subject:
    """Its noise is scaled to zero, so that every runtime gives the same samples."""
    settings = Path(hf_hub_download(_PIPER[0], f"{_PIPER[1]}.json")).read_text()
    table = json.loads(settings)["phoneme_id_map"]

    def call(text: str) -> dict[str, np.ndarray]:
        known = [each for each in _phonemes(text) if each in table]
        ids = [table[each][0] for each in "_".join(["^", *known, "$"])]
        lengths, scales = np.int64([len(ids)]), np.float32([0, 1, 0])
        return {"input": np.int64([ids]), "input_lengths": lengths, "scales": scales}

    calls = {label: call(text) for label, text in _SENTENCES.items()}
    return Subject(
        Path(hf_hub_download(*_PIPER)), calls, {"phonemes": "1..1024"}, is_sensitive=True
    )


def kokoro(folder: Path) -> Subject:
    """Its style is drawn at random, in place of a voice's."""
    tokenizer = json.loads(Path(hf_hub_download(_KOKORO, "tokenizer.json")).read_text())
    table = tokenizer["model"]["vocab"]

    def call(text: str) -> dict[str, np.ndarray]:
        ids = [0, *(table[each] for each in _phonemes(text) if each in table), 0]
        style = 0.1 * _image(1, 256)
        return {"input_ids": np.int64([ids]), "style": style, "speed": np.float32([1])}

    calls = {label: call(text) for label, text in _SENTENCES.items()}
    path = Path(hf_hub_download(_KOKORO, "onnx/model.onnx"))
    return Subject(path, calls, {"sequence_length": "3..512"})


SEQUENCES = {each.__name__: each for each in (recogniser, detector, piper, kokoro)}
