"""The part of model.json that says what the builds were made from."""

from importlib.metadata import version
from pathlib import Path

from ...core.files import digest_of
from ..model import Model


def origin_of(source: object, model: Model, iree_version: str) -> dict[str, object]:
    """A program that is in memory has no file, so its imported MLIR and weights are hashed."""
    if isinstance(source, Path):
        name, main, data = source.name, source, model.files
    else:
        name, main, data = None, model.path, tuple(path for _, path in model.parameters)
    hashes = {"sha256": digest_of(main), "data_sha256": {p.name: digest_of(p) for p in data}}
    return {
        "source": {"name": name, **hashes},
        "versions": {"dispatch-profiler": version("dispatch-profiler"), "iree": iree_version},
    }
