"""Finding a torch.compile graph's build again in a later process, with no export or import."""

import hashlib
import json
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..core.files import write_atomically
from ..models.importers.torch.program import to_numpy

_LIBRARIES = ("torch", "_operator", "operator", "builtins", "math")


def graph_key(
    graph: Any, arguments: Sequence[Any], frozen: Container[int], context: object
) -> str | None:
    """Hash all that a build depends on. A graph that calls the user's own code has no key."""
    nodes = list(graph.graph.nodes)
    if not all(map(_is_self_contained, nodes)):
        return None
    modes = (
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
    )
    traced = [node.meta.get("example_value") for node in nodes if node.op == "placeholder"]
    shapes = [getattr(each, "shape", each) for each in traced]
    described = (graph.code, shapes, modes, context, torch.__version__, _our_files())
    digest = hashlib.sha256(repr(described).encode())
    for each in filter(torch.is_tensor, arguments):
        digest.update(repr((each.dtype, each.shape, each.stride(), id(each) in frozen)).encode())
        if id(each) in frozen:
            digest.update(to_numpy(each).reshape(-1).view("uint8").data)
    return digest.hexdigest()


def _is_self_contained(node: Any) -> bool:
    """Tell whether the graph's code says all that this node does."""
    if node.op != "call_function":
        return node.op in ("placeholder", "call_method", "output")
    module = str(getattr(node.target, "__module__", ""))
    is_custom_op = module.startswith("torch._ops") and not module.endswith(".aten")
    return module.partition(".")[0] in _LIBRARIES and not is_custom_op


@cache
def _our_files() -> list[int]:
    """A checkout changes with no new version."""
    return [path.stat().st_mtime_ns for path in sorted(Path(__file__).parents[1].rglob("*.py"))]


def recall(folder: Path, key: str) -> tuple[Path, Any] | None:
    """Return the module and the notes that were kept with it, if the cache still has both."""
    with suppress(OSError, ValueError):
        module, notes = json.loads(_path(folder, key).read_text())
        if (folder / module).is_file():
            return folder / module, notes
    return None


def keep(folder: Path, key: str, module: Path, notes: object) -> None:
    write_atomically(_path(folder, key), json.dumps([str(module.relative_to(folder)), notes]))


def _path(folder: Path, key: str) -> Path:
    return folder / "graphs" / f"{key}.json"
