"""Finding the parts that could be narrowed, and the forms that a target has for them."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

import numpy as np

from ...core.arrays import Array
from ...core.errors import ProfilerError
from ...core.sizes import highest, largest, lowest
from ...core.target import Target
from ...generators.configs import ranked_candidates
from ...operations.base import Operation
from ...operations.block_matmul import BLOCKS
from ...operations.conv import Conv
from ...operations.product import Product
from ...operations.quantized import QuantizedProduct
from ...recipes.cpu.microkernels import worth_trying
from ..graph.expressions import Expressions, UnreadableError
from ..graph.graph import Graph, View
from ..graph.ir import Op, functions_of, node_names
from ..matching.dequantizing import quantized_in, through_dequantizing
from ..matching.factors import values_of
from ..matching.match import Match
from ..matching.matchers.conv import conv_matches
from ..matching.matchers.matmul import FEW_ROWS, matmul_matches
from ..matching.products import is_convolution, is_matmul
from ..matching.step_functions import before_step_functions, rounds
from ..model import MAIN
from ..planning.precision import AUTO, Form
from .attention import Attending, attending_at

Kind = TypeVar("Kind", bound=Operation)
# A shorter sum is mostly the work of rounding its terms.
_LEAST_DEPTH = 8
# The cost model is trusted this far between two recipes.
_CLEARLY_FASTER = 1.2


@dataclass(frozen=True)
class Member:
    """A product in f32 with constant weights, without the ops that follow it."""

    op: Op
    match: Match
    operation: Product
    stored: Array
    """These are its weights, with an axis for each factor of their layout."""

    @property
    def start(self) -> Op:
        return self.op

    @property
    def weights(self) -> Array:
        """Return the weights as [tap, channel of the group, group, column of the group]."""
        operation = self.operation
        weights = self.stored.astype(np.float32, copy=False).reshape(largest(operation.rhs_shape))
        weights = weights.T if operation.rhs_transposed else weights
        channels = channels_of(operation) // operation.groups
        return weights.reshape(-1, channels, operation.groups, operation.n // operation.groups)


@dataclass(frozen=True)
class Products:
    """Products that read one activation share its rounding, and so are narrowed together."""

    activation: View
    members: Sequence[Member]

    @property
    def first(self) -> Product:
        return self.members[0].operation

    @property
    def name(self) -> str:
        own = (each.operation for each in self.members)
        return "+".join(f"{each.kind}_{each.n}x{each.k}" for each in own)

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(name for each in self.members for name in node_names(each.op.location))

    def has_kernels(self, form: Form, target: Target) -> bool:
        return all(_has_kernel(each.operation, form, target) for each in self.members)

    def forms_for(self, mode: str, target: Target) -> list[Form]:
        """List the forms that are worth trying. Only `auto` has more than one."""
        rows = self.first.size("m")
        is_matmul = not isinstance(self.first, Conv)
        may_stream = is_matmul and lowest(rows) <= FEW_ROWS
        always_streams = is_matmul and highest(rows) <= FEW_ROWS
        if mode == "bf16":
            forms = [Form.BF16] if has_bf16(target) and not always_streams else []
            forms += [Form.BF16_WEIGHTS] if may_stream else []
        elif always_streams:
            forms = [Form.INT8_WEIGHTS, Form.INT4_WEIGHTS]
            forms = [each for each in forms if self.has_kernels(each, target)] or [Form.INT8]
        else:
            forms = [Form.INT8]
            if mode == AUTO and (has_bf16(target) or may_stream):
                forms.append(Form.BF16 if has_bf16(target) else Form.INT8_WEIGHTS)
        forms = [each for each in forms if self.has_kernels(each, target)]
        return forms if mode == AUTO else forms[:1]


@dataclass(frozen=True)
class OneAttention:
    attending: Attending

    @property
    def members(self) -> Sequence[Attending]:
        return [self.attending]

    @property
    def name(self) -> str:
        return self.attending.name

    @property
    def nodes(self) -> tuple[str, ...]:
        return self.attending.nodes

    def has_kernels(self, form: Form, target: Target) -> bool:
        return form == Form.F32 or (form == Form.BF16 and self.attending.has_bf16_kernel(target))

    def forms_for(self, mode: str, target: Target) -> list[Form]:
        gains = has_bf16(target) and self.attending.operation.queries > FEW_ROWS
        return [Form.BF16] if gains and self.has_kernels(Form.BF16, target) else []


Group = Products | OneAttention


def is_faster_in_f32(group: Group, target: Target) -> bool:
    """Winograd's convolution saves more multiplications than bf16 does, on large images."""
    if not isinstance(group, Products):
        return False
    costs = [
        sum(
            ranked_candidates(m.operation.with_types(types).canonical(), target)[0].cost
            for m in group.members
        )
        for types in ("f32", "bf16:f32")
    ]
    return _CLEARLY_FASTER * costs[0] < costs[1]


def has_bf16(target: Target) -> bool:
    """Tell whether the target multiplies bf16 faster than f32."""
    return len(worth_trying("bf16", target)) > 1


def channels_of(operation: Product) -> int:
    return highest(operation.lhs_shape[-1]) if isinstance(operation, Conv) else operation.k


@cache
def _has_kernel(operation: Product, form: Form, target: Target) -> bool:
    if form in (Form.INT8_WEIGHTS, Form.INT4_WEIGHTS):
        return not isinstance(operation, Conv) and operation.k % BLOCKS[0] == 0
    if form == Form.BF16_WEIGHTS:
        return not isinstance(operation, Conv)
    narrow: Operation = operation
    try:
        if form == Form.BF16:
            narrow = operation.with_types("bf16:f32")
        elif form == Form.INT8:
            if operation.window and operation.window.spread != (1, 1):
                return False
            narrow = QuantizedProduct.of(in_rows(operation).with_types("i8"), "ui8", "i8", "f32")
    except ProfilerError:
        return False
    return bool(ranked_candidates(narrow.canonical(), target))


def without_extras(operation: Kind) -> Kind:
    """Drop a product's epilogue, and the narrower type of weights that lose nothing in it."""
    if isinstance(operation, Product):
        return replace(operation, tail=(), weight_type="")
    return operation


def in_rows(operation: Product) -> Product:
    """Return the product with its operands row-major, or with their channels last."""
    return operation if isinstance(operation, Conv) else operation.with_layout("tt")


def groups_in(graph: Graph, function: str = MAIN) -> list[Group]:
    """Return the groups in program order. A product in a loop or a branch has none."""
    owner, stepped = functions_of(graph.module)[function], before_step_functions(graph)
    by_activation: dict[object, list[Member]] = defaultdict(list)
    views, attentions = {}, list[Group]()
    for op in (each for each in graph.ops if each.parent == owner):
        member = _member_at(graph, op)
        if not member and (attending := attending_at(graph, op)):
            attentions.append(OneAttention(attending))
        # What is exact in front of a step function is likely to be an index or a count.
        if member and (op.result not in stepped or rounds(graph, op)):
            view = member.match.operands[0]
            view = graph.whole_origin(view) or view
            key = view, member.operation.lhs_shape, member.operation.lhs_transposed
            views[key] = view
            by_activation[key].append(member)
    products = (Products(view, by_activation[key]) for key, view in views.items())
    return sorted([*products, *attentions], key=lambda group: graph.places[group.members[0].op])


def _member_at(graph: Graph, op: Op) -> Member | None:
    whole = partial(conv_matches, splits=False)
    matches = matmul_matches if is_matmul(graph, op) else is_convolution(graph, op) and whole
    if not matches or graph.is_constant(op.result):
        return None
    with suppress(UnreadableError, ProfilerError):
        match = next(matches(graph, op, graph.places), None)
        if not match or not isinstance(operation := match.operation, Product):
            return None
        view, types = match.operands[1], (operation.input_type, operation.result_type)
        is_plain = operation.constant_weights and not operation.batched and types == ("f32", "f32")
        if not is_plain or operation.k < _LEAST_DEPTH or view.layout.is_broadcast:
            return None
        if quantized_in(Expressions(graph, through_dequantizing(graph)).of(view)):
            return None
        weights = values_of(graph, view)
        if weights is not None and np.isfinite(weights).all():
            return Member(op, match, without_extras(operation), weights)
    return None


def digest_of_weights(groups: Sequence[Group]) -> str:
    """A few thousand of each product's weights tell one training from another."""
    digest = hashlib.sha256()
    for member in (each for group in groups for each in group.members if isinstance(each, Member)):
        picked = member.stored.flat[:: member.stored.size // 4093 + 1]
        digest.update(picked.astype(np.float32).tobytes())
    return digest.hexdigest()
