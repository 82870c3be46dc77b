"""The models of benchmarks/models.py, each as an ONNX file with sample inputs."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from cnns import ResNet18, mobilenet_v2
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

_MINILM = "Xenova/all-MiniLM-L6-v2"
_MINILM_SIZES = [(1, 1), (1, 8), (1, 32), (1, 128), (2, 77), (4, 200), (1, 512), (8, 512)]
Inputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Subject:
    path: Path
    calls: dict[str, Inputs]
    """Inputs to time it on, each with a label."""
    ranges: dict[str, str] = field(default_factory=dict)
    is_sensitive: bool = False
    """If so, it is held to what rounding does to the reference, where that is more than usual."""


def _exported(
    name: str, build: Callable[[], torch.nn.Module], x: np.ndarray, folder: Path
) -> Subject:
    path = folder / f"{name}.onnx"
    if not path.exists():
        torch.onnx.export(
            build().eval(), (torch.from_numpy(x),), path, input_names=["x"], verbose=False
        )
    return Subject(path, {"": {"x": x}})


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _tokens(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1000, 20000, shape)


def _sentences(batch: int, length: int) -> Inputs:
    ids = _tokens(batch, length)
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


def minilm(folder: Path, file: str = "model.onnx") -> Subject:
    return Subject(Path(hf_hub_download(_MINILM, f"onnx/{file}")), {"": _sentences(1, 128)})


def minilm_dynamic(folder: Path) -> Subject:
    calls = {f"{batch}×{length}": _sentences(batch, length) for batch, length in _MINILM_SIZES}
    return Subject(minilm(folder).path, calls, {"batch_size": "1..8", "sequence_length": "1..512"})


def resnet18(folder: Path) -> Subject:
    def build() -> torch.nn.Module:
        model = ResNet18()
        model.load_state_dict(
            load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        )
        return model

    return _exported("resnet18", build, _normal(1, 3, 224, 224), folder)


def mobilenet(folder: Path) -> Subject:
    return _exported("mobilenet", mobilenet_v2, _normal(1, 3, 224, 224), folder)


class _First(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, **keywords: object) -> None:
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, x):
        return self.model(x, **self.keywords)[0]


def resnet50(folder: Path) -> Subject:
    def build() -> torch.nn.Module:
        return _First(
            transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        )

    return _exported("resnet50", build, _normal(1, 3, 224, 224), folder)


def vit(folder: Path) -> Subject:
    def build() -> torch.nn.Module:
        name = "google/vit-base-patch16-224"
        return _First(transformers.AutoModelForImageClassification.from_pretrained(name))

    return _exported("vit", build, _normal(1, 3, 224, 224), folder)


class _Detector(_First):
    def forward(self, x):
        found = self.model(x)
        return found.logits, found.pred_boxes


def detr_module() -> torch.nn.Module:
    """Its own backbone needs timm and torchvision, so a classifier's takes its place."""
    resnet = transformers.ResNetModel.from_pretrained("microsoft/resnet-50")
    config = transformers.ResNetConfig(out_features=["stage4"])
    model = transformers.DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50",
        config=transformers.DetrConfig(backbone_config=config, num_labels=91),
    )
    backbone = next(m for m in model.modules() if isinstance(m, transformers.ResNetBackbone))
    backbone.load_state_dict(resnet.state_dict())
    return _Detector(model)


def detr(folder: Path) -> Subject:
    return _exported("detr", detr_module, _normal(1, 3, 480, 640), folder)


def whisper(folder: Path) -> Subject:
    def build() -> torch.nn.Module:
        return _First(transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder)

    return _exported("whisper", build, _normal(1, 80, 3000), folder)


def distilgpt2(folder: Path) -> Subject:
    def build() -> torch.nn.Module:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        return _First(model, use_cache=False)

    return _exported("distilgpt2", build, _tokens(1, 128), folder)


def _decoder(folder: Path) -> Path:
    from language_model import Decoder

    path = folder / "smollm2.onnx"
    if not path.exists():
        Decoder().export_onnx(str(path))
    return path


def _step(path: Path, tokens: int, past: int) -> Inputs:
    return step_after(path, _tokens(1, past + tokens), past)


def step_after(path: Path, ids: np.ndarray, past: int) -> Inputs:
    """Return a decoder's inputs, with the cache that the first `past` tokens leave."""
    session = onnxruntime.InferenceSession(path)
    empty = {
        each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32)
        for each in session.get_inputs()[1:]
    }
    cache = session.run(None, {"input_ids": ids[:, :past], **empty})[1:] if past else empty.values()
    return {"input_ids": ids[:, past:], **dict(zip(empty, cache, strict=True))}


def smollm2(folder: Path) -> Subject:
    return Subject(_decoder(folder), {"": _step(_decoder(folder), 1, 127)})


def smollm2_dynamic(folder: Path) -> Subject:
    path = _decoder(folder)
    calls = {"prefill of 64": _step(path, 64, 0), "decode after 96": _step(path, 1, 96)}
    return Subject(path, calls, {"tokens": "1..64", "past": "0..127"})


def smollm2_int4(folder: Path) -> Subject:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    path = folder / "smollm2_int4.onnx"
    if not path.exists():
        quantizer = MatMulNBitsQuantizer(
            str(_decoder(folder)), block_size=32, is_symmetric=True, accuracy_level=4
        )
        quantizer.process()
        quantizer.model.save_model_to_file(str(path), use_external_data_format=True)
    calls = {"prefill of 128": _step(path, 128, 0), "decode after 127": _step(path, 1, 127)}
    return Subject(path, calls, {"tokens": "1..128", "past": "0..127"})


def _qdq(subject_of: Callable[[Path], Subject], folder: Path) -> Subject:
    subject = subject_of(folder)
    path, samples = subject.path.with_stem(f"{subject.path.stem}_qdq"), iter(subject.calls.values())

    class Samples(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    if not path.exists():
        quantization.quantize_static(
            subject.path,
            path,
            Samples(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    return replace(subject, path=path)


GROUPS: dict[str, dict[str, Callable[[Path], Subject]]] = {
    "float": {
        f.__name__: f
        for f in (minilm, resnet18, resnet50, mobilenet, detr, whisper, distilgpt2, smollm2)
    },
    "dynamic": {f.__name__: f for f in (minilm_dynamic, smollm2_dynamic)},
    "quantized": {
        "minilm_int8": partial(minilm, file="model_quantized.onnx"),
        "smollm2_int4": smollm2_int4,
        "resnet18_qdq": partial(_qdq, resnet18),
        "mobilenet_qdq": partial(_qdq, mobilenet),
    },
}
SUBJECTS = {name: make for group in GROUPS.values() for name, make in group.items()}
