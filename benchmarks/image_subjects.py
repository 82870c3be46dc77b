"""The models of benchmarks/models.py whose images have any size, or three dimensions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from image_nets import UNet3d, small_cnn, super_resolution
from subjects import Subject, detr_module

from profiler.core.sizes import crossed


def _subject(
    path: Path,
    build: Callable[[], torch.nn.Module],
    shapes: Sequence[tuple[int, ...]],
    side: str = "",
) -> Subject:
    """With a range for each `side` of the image, one export serves all the shapes."""
    random = np.random.default_rng(0)
    calls = {crossed(each[2:]): {"x": random.standard_normal(each, np.float32)} for each in shapes}
    if not path.exists():
        torch.manual_seed(0)
        torch.onnx.export(
            build().eval(),
            (torch.zeros(shapes[len(shapes) // 2]),),
            path,
            input_names=["x"],
            dynamic_shapes=({2: "height", 3: "width"},) if side else None,
            verbose=False,
        )
    return Subject(path, calls, dict.fromkeys(["height", "width"] if side else [], side))


def cnn_any_size(folder: Path) -> Subject:
    sizes = [(64, 64), (97, 131), (224, 224), (333, 250), (480, 640)]
    return _subject(folder / "cnn_any_size.onnx", small_cnn, [(1, 3, *s) for s in sizes], "32..640")


def detr_any_size(folder: Path) -> Subject:
    shapes = [(1, 3, *s) for s in [(256, 256), (333, 500), (480, 640), (641, 427), (600, 800)]]
    subject = _subject(folder / "detr_any_size.onnx", detr_module, shapes, "224..800")
    # On noise, both peers are further than 1e-3 from PyTorch's f64.
    return replace(subject, is_sensitive=True)


def unet3d(folder: Path) -> Subject:
    return _subject(folder / "unet3d.onnx", UNet3d, [(1, 1, 32, 64, 64)])


def superres(folder: Path) -> Subject:
    return _subject(folder / "superres.onnx", super_resolution, [(1, 3, 128, 128)])


IMAGES = {f.__name__: f for f in (cnn_any_size, unet3d, superres, detr_any_size)}
