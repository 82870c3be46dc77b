"""What a kernel costs, and sizes at which it costs no more than a limit."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from ..spec import KernelSpec, Limits
from .loading import load, sizes_in

# Sizes up to this are mostly those of filters, strides and groups.
_SMALLEST_HALVED = 17
_WORTH_A_HALVING = 0.99


@dataclass(frozen=True)
class Cost:
    flops: float
    bytes: int
    """This counts the inputs, the weights and every intermediate result."""
    kernel_class: str

    def excess(self, limits: Limits) -> float:
        return max(self.flops / limits.flops, self.bytes / limits.bytes)


class _Counter(TorchDispatchMode):  # type: ignore[misc]
    """Products count as PyTorch counts them, and other ops one for each element."""

    def __init__(self) -> None:
        super().__init__()
        self.flops: dict[str, float] = {}
        self.bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        outputs = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        if op.is_view or "view" in op.name() or not outputs:
            return result
        self.bytes += sum(output.nbytes for output in outputs)
        if formula := flop_registry.get(op.overloadpacket):
            name, flops = op.name(), formula(*args, **(kwargs or {}), out_val=result)
            kind = "conv" if "conv" in name else "batch_matmul" if "bmm" in name else "matmul"
            kind = "matvec" if kind == "matmul" and 1 in outputs[0].shape else kind
        else:
            tensors = [leaf for leaf in tree_leaves(args) if torch.is_tensor(leaf)] + outputs
            kind, flops = "element_wise", max(tensor.numel() for tensor in tensors)
        self.flops[kind] = self.flops.get(kind, 0) + flops
        return result


def cost_of(spec: KernelSpec) -> Cost:
    loaded = load(spec, "meta")
    held = sum(tensor.nbytes for tensor in (*loaded.tensors, *loaded.state.values()))
    with torch.no_grad(), torch.device("meta"), _Counter() as counter:
        loaded.model(*loaded.arguments)
    products = {kind: flops for kind, flops in counter.flops.items() if kind != "element_wise"}
    kind = max(products, key=products.__getitem__, default="element_wise")
    return Cost(sum(counter.flops.values()), held + counter.bytes, kind)


def scaled(spec: KernelSpec, limits: Limits) -> KernelSpec:
    """Halve the largest size, with all that equal it, until the kernel is within the limits.

    A halving is skipped if it breaks the kernel or saves nothing. Only a batch goes below 9.
    """
    sizes = {old: abs(old) for old in sizes_in(spec)}
    cost, stuck = cost_of(spec), set()

    def changed(sizes: dict[int, int]) -> KernelSpec:
        return replace(
            spec, sizes=tuple(item for item in sorted(sizes.items()) if item[1] != abs(item[0]))
        )

    while cost.excess(limits) > 1:
        free = [
            o
            for o, size in sizes.items()
            if o not in stuck and size >= (2 if o < 0 else _SMALLEST_HALVED)
        ]
        if not free:
            break
        largest = max(sizes[old] for old in free)
        equal = [old for old in free if sizes[old] == largest]
        # A batch goes first and alone, unless the kernel needs it to equal another size.
        group = [old for old in equal if old < 0] or equal
        for attempt in [group] if group == equal else [group, equal]:
            trial = {**sizes, **dict.fromkeys(attempt, largest // 2)}
            with suppress(Exception):  # The kernel's own code says what sizes go together.
                smaller = cost_of(changed(trial))
                if smaller.excess(limits) < _WORTH_A_HALVING * cost.excess(limits):
                    sizes, cost = trial, smaller
                    break
        else:
            stuck.update(group)
    return changed(sizes)
