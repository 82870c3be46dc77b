"""Calling a tuned model."""

from pathlib import Path

from ..core.files import StrPath
from ..models.loading import LoadedModel


def load(output_dir: StrPath, *, device: str | None = None) -> LoadedModel:
    """What `tune_model` wrote, as a callable on numpy arrays. It needs only IREE's runtime."""
    return LoadedModel(Path(output_dir), device)
