"""From a kernel's file to its model and inputs."""

import ast
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ....core.errors import ProfilerError
from ....core.files import read_text
from ..spec import KernelSpec, TensorSpec

TORCH_TYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "i1": torch.bool,
}
_MAX_BYTES = 1 << 24


@dataclass(frozen=True)
class Loaded:
    model: Any
    arguments: list[Any]

    @property
    def tensors(self) -> list[Any]:
        return [each for each in self.arguments if torch.is_tensor(each)]

    @property
    def state(self) -> dict[str, Any]:
        """Collect parameters, buffers, and the tensors that modules hold as plain attributes."""
        held = {
            f"{prefix}.{name}".lstrip("."): value
            for prefix, module in self.model.named_modules()
            for name, value in vars(module).items()
            if torch.is_tensor(value)
        }
        return {**dict(self.model.named_parameters()), **dict(self.model.named_buffers()), **held}

    def with_tensors(self, tensors: list[Any]) -> list[Any]:
        unused = iter(tensors)
        return [next(unused) if torch.is_tensor(each) else each for each in self.arguments]


def _literal_assignments(tree: ast.Module) -> Iterator[tuple[list[str], ast.Assign]]:
    """Find the file's top-level assignments of literals, which are where sizes come from."""
    for node in tree.body:
        if isinstance(node, ast.Assign):
            names = [n.id for t in node.targets for n in ast.walk(t) if isinstance(n, ast.Name)]
            if not any(isinstance(part, ast.Name | ast.Lambda) for part in ast.walk(node.value)):
                yield names, node


def _resized(value: Any, sizes: dict[int, int]) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(_resized(each, sizes) for each in value)
    return sizes.get(value, value) if type(value) is int else value


def _parse(spec: KernelSpec) -> ast.Module:
    return ast.parse(read_text(spec.path, _MAX_BYTES), str(spec.path))


def _value(node: ast.Assign) -> Any:
    return eval(compile(ast.Expression(node.value), "<size>", "eval"), {})  # The kernel's own code.


def _is_batch(names: list[str]) -> bool:
    return len(names) == 1 and "batch" in names[0].lower()


def sizes_in(spec: KernelSpec) -> set[int]:
    """List the integers that the file sets. A batch size is negated, to tell it from others."""
    found = set()
    for names, node in _literal_assignments(_parse(spec)):
        leaves = [v for v in torch.utils._pytree.tree_leaves(_value(node)) if type(v) is int]
        found |= {-size if _is_batch(names) else size for size in leaves if size > 0}
    return found


def _execute(spec: KernelSpec) -> types.ModuleType:
    tree = _parse(spec)
    plain = {old: new for old, new in spec.sizes if old > 0}
    batches = {-old: new for old, new in spec.sizes if old < 0}
    for names, node in _literal_assignments(tree) if spec.sizes else ():
        value = _value(node)
        if (resized := _resized(value, batches if _is_batch(names) else plain)) != value:
            node.value = ast.parse(repr(resized), mode="eval").body
    module = sys.modules["kernelbench_kernel"] = types.ModuleType("kernelbench_kernel")
    module.__file__ = str(spec.path)
    exec(compile(tree, str(spec.path), "exec"), vars(module))
    for name in ("Model", "get_inputs", "get_init_inputs"):
        if not hasattr(module, name):
            raise ProfilerError(f"it defines no {name}")
    return module


def load(spec: KernelSpec, device: str) -> Loaded:
    """Make the kernel in eval mode, with a fixed seed. On the meta device it takes no memory."""
    torch.manual_seed(0)
    module, dtype = _execute(spec), TORCH_TYPES[spec.dtype]
    with torch.device(device):
        arguments = module.get_init_inputs() if spec.init_args is None else spec.init_args
    try:
        with torch.device(device):
            model = module.Model(*arguments)
    except (RuntimeError, NotImplementedError):
        if device != "meta":
            raise
        model = module.Model(*arguments).to(device)  # It reads a tensor's value as it is built.
    model = model.to(dtype).eval().requires_grad_(False)
    for owner in model.modules():
        for name, value in list(vars(owner).items()):
            if torch.is_tensor(value):
                setattr(owner, name, _cast(value.to(device), dtype))
    with torch.device("meta" if spec.inputs else device):
        inputs = list(module.get_inputs())
    if spec.inputs:
        with torch.device(device):
            owns = [*inputs, *[None] * len(spec.inputs)]
            return Loaded(
                model, [_made(w, own, dtype) for w, own in zip(spec.inputs, owns, strict=False)]
            )
    return Loaded(model, [_cast(each, dtype) for each in inputs])


def _cast(value: Any, dtype: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    return (value.to(dtype) if value.is_floating_point() else value).contiguous()


def _made(wanted: TensorSpec, own: Any, dtype: Any) -> Any:
    if wanted.element:
        dtype = TORCH_TYPES[wanted.element]
    elif torch.is_tensor(own) and not own.is_floating_point():
        dtype = own.dtype
    shape = wanted.shape
    if wanted.fill == "rnd":
        return (torch.rand(shape) if dtype.is_floating_point else torch.randint(2, shape)).to(dtype)
    if wanted.fill == "id" and len(shape) > 1:
        return torch.eye(*shape[-2:]).expand(shape).to(dtype).contiguous()
    return torch.full(shape, int(wanted.fill != "0"), dtype=dtype)
