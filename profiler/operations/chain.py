"""Layers that follow each other in one operation, so that what lies between them stays in cache."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import log2
from typing import ClassVar, Self, TypeVar

import numpy as np

from ..core.arrays import NUMPY_TYPES, Array
from ..core.errors import ProfilerError, unknown
from ..core.sizes import Polynomial, Shape, count_of, crossed, largest
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Epilogue, Operands, ending_in
from .base import Operand
from .cases import Case
from .conv import Conv
from .epilogues import STEPS_PATTERN, epilogue_of
from .fusing import Fusing
from .matmul import Matmul
from .names import RANGE_PATTERN, SIZE_PATTERN, parse_shape, parse_sizes_of_name
from .window import STEPS_OF_WINDOW, Sliding, Window, steps_in_name

_NAME = re.compile(f"((?:{RANGE_PATTERN}x){{1,3}}{SIZE_PATTERN})_(f32|bf16)_(.+)", re.ASCII)
_LAYER = re.compile(
    f"(?:pw(?P<width>{SIZE_PATTERN})|dw(?P<kernel>{SIZE_PATTERN}x{SIZE_PATTERN}){STEPS_OF_WINDOW})"
    + STEPS_PATTERN,
    re.ASCII,
)
ORDERS = ("pdp", "pd", "dp", "pp")
"""Pointwise and depthwise layers may come in these orders."""
# Each layer's sums round, and the next layer adds those errors up.
_RELATIVE_ERRORS = {"f32": 1e-5, "bf16": 2**-7}
_Argument = TypeVar("_Argument")


@dataclass(frozen=True)
class Layer:
    """A pointwise layer multiplies each pixel by a matrix. A depthwise one has a `window`."""

    width: int
    window: Window | None = None
    """The window is that of one image."""
    tail: tuple[str, ...] = ()
    in_model: Epilogue | None = None
    """In a model, this is the epilogue that `tail` stands in for."""

    @property
    def epilogue(self) -> Epilogue:
        return self.in_model or epilogue_of(self.tail, "f32")

    @property
    def label(self) -> str:
        window = self.window
        own = f"dw{crossed(window.kernel)}_{window.label}" if window else f"pw{self.width}"
        return "_".join([own, *self.tail])


@dataclass(frozen=True)
class Chain(Fusing):
    """The input is `count` images or rows, each of the shape `item`. All weights are constant."""

    count: int
    item: tuple[int, ...]
    layers: tuple[Layer, ...]
    element: str = "f32"
    """Each layer's input and weights have this type. Its sums, and the last's result, are f32."""

    kinds = ("chain",)
    example = (
        "chain_1x56x56x24_f32_pw144_bias_relu_dw3x3_s1_p1_bias_relu_pw24_bias_add (an NHWC image, "
        "then pointwise and depthwise layers, each with its fused steps) or "
        "chain_3136x96_f32_pw384_bias_gelu_pw96_bias"
    )
    suite_keys: ClassVar = {"shape": None, "dtype": "f32", "layers": None}
    default_suite = "chains"
    dynamic_fields = ("count", "height", "width")

    def __post_init__(self) -> None:
        order = "".join("d" if layer.window else "p" for layer in self.layers)
        if order not in ORDERS or len(self.item) != (3 if "d" in order else 1):
            raise ProfilerError(
                "a chain is a dw layer on an image with a pw layer on either side or both, or two "
                "pw layers on a matrix."
            )
        if self.element not in _RELATIVE_ERRORS:
            raise unknown("type", self.element, _RELATIVE_ERRORS)
        if any("m" in own.dims for each in self.layers[:-1] for own in each.epilogue.operands):
            raise ProfilerError("only the last layer of a chain can have add or mul.")
        super().__post_init__()

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        if not (name := _NAME.fullmatch(rest)):
            return None
        count, *sizes = parse_sizes_of_name(name[1])
        item, layers = largest(sizes), list[Layer]()
        *size, width = item
        for match in map(_LAYER.fullmatch, re.split("_(?=[pd]w)", name[3])):
            if not match or match["g"] or (match["kernel"] and len(size) != 2):
                return None
            width, window = int(match["width"] or width), None
            if match["kernel"]:
                fields = {"size": tuple(size), "kernel": parse_shape(match["kernel"])}
                fields |= steps_in_name(match)
                window = Window.between(images=1, channels=width, groups=width, **fields)
            layers.append(Layer(width, window, tuple(match["steps"].split("_")[1:])))
        return cls.of((count, *sizes), layers, name[2])

    @classmethod
    def of(cls, shape: Shape, layers: Sequence[Layer], element: str) -> Self:
        """The layers' windows are those of the largest image."""
        sizes = zip(cls.dynamic_fields, shape[:-1], strict=False)
        ranges = tuple((name, size) for name, size in sizes if isinstance(size, Polynomial))
        count, *item = largest(shape)
        return cls(cls.kinds[0], count, tuple(item), tuple(layers), element, ranges=ranges)

    def at(self, sizes: Mapping[str, int]) -> Self:
        names = self.dynamic_fields[: len(self.item)]
        count, *size = map(sizes.get, names, (self.count, *self.item))
        layers = [
            replace(each, window=each.window and replace(each.window, size=tuple(size)))
            for each in self.layers
        ]
        return self.of((count, *size, self.item[-1]), layers, self.element)

    @property
    def sliding(self) -> Sliding | None:
        """Return the window of the depthwise layer, if there is one."""
        window = next((layer.window for layer in self.layers if layer.window), None)
        if window is None:
            return None
        own = Sliding.of(replace(window, images=self.count), self)
        return replace(own, images=self.size("count"))

    @property
    def name(self) -> str:
        labels = (layer.label for layer in self.layers)
        return "_".join([self.kind, crossed(self.shapes[0]), self.element, *labels])

    @property
    def shapes(self) -> list[Shape]:
        """List the shape of the input, and of each layer's result."""
        sliding = self.sliding
        shapes: list[Shape] = [
            (self.size("count"), *(sliding.size if sliding else ()), self.item[-1])
        ]
        for layer in self.layers:
            size = sliding.output if sliding and layer.window else shapes[-1][1:-1]
            shapes.append((self.size("count"), *size, layer.width))
        return shapes

    @property
    def products(self) -> list[Conv | Matmul]:
        """Give each layer as an operation of its own."""
        found: list[Conv | Matmul] = []
        for layer, (*pixels, depth) in zip(self.layers, self.shapes, strict=False):
            fields = {"constant_weights": True, "tail": layer.tail, "input_type": self.element}
            if layer.window and self.sliding:
                found.append(Conv.of(self.sliding, layer.width, "depthwise_conv2d", **fields))
            else:
                sizes = {"m": count_of(pixels), "n": layer.width, "k": depth}
                found.append(Matmul.sized("matmul", **sizes, **fields))
        return found

    @property
    def inputs(self) -> list[Operand]:
        """Each layer's weights are followed by its epilogue's operands, except for the last's."""
        products, found = self.products, [Operand("image", self.shapes[0], self.element)]
        for layer, product in zip(self.layers[:-1], products, strict=False):
            fused = product.fused_inputs(layer.epilogue)
            found += [product.inputs[1], *(replace(each, is_constant=True) for each in fused)]
        return [*found, products[-1].inputs[1]]

    def by_layer(self, arguments: Sequence[_Argument]) -> Iterator[Sequence[_Argument]]:
        """Yield each layer's weights and fused operands, from all the arguments."""
        start = 1
        for layer in self.layers[:-1]:
            stop = start + 1 + len(layer.epilogue.operands)
            yield arguments[start:stop]
            start = stop
        yield arguments[start:]

    def operands_by_layer(self, given: Operands) -> Iterator[Operands]:
        """Yield each layer's operands. All have the chain's input as their lhs."""
        inner = (ending_in(layer.epilogue, "f32", self.element) for layer in self.layers[:-1])
        epilogues = [*inner, given.epilogue]
        tensors = self.by_layer([*given.tensors, *given.fused])
        for epilogue, (weights, *fused) in zip(epilogues, tensors, strict=True):
            yield Operands((given.lhs, weights), epilogue, tuple(fused))

    @property
    def result_shape(self) -> Shape:
        return self.shapes[-1]

    @property
    def result_dims(self) -> str:
        return "m" * len(self.item) + "n"

    @property
    def outputs(self) -> list[Operand]:
        return [Operand("result", self.result_shape, "f32")]

    @property
    def epilogue(self) -> Epilogue:
        return self.layers[-1].epilogue

    @property
    def flops(self) -> int:
        return sum(product.flops for product in self.products)

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        value = given.lhs
        for product, own in zip(self.products, self.operands_by_layer(given), strict=True):
            shapes = (each.shape for each in product.fused_inputs(own.epilogue))
            fused = [
                linalg.reshape(function, *each) for each in zip(own.fused, shapes, strict=True)
            ]
            tensors = linalg.reshape(function, value, product.lhs_shape), own.rhs
            (value,) = product.in_linalg(function, Operands(tensors, own.epilogue, tuple(fused)))
        return [linalg.reshape(function, value, self.result_shape)]

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        value = arrays[0]
        for product, own in zip(self.products, self.by_layer(arrays), strict=True):
            if self.rounds_to_bf16:
                value = value.astype(NUMPY_TYPES["bf16"]).astype(value.dtype)
            (value,) = product.reference([value.reshape(largest(product.lhs_shape)), *own])
        return [value.reshape(largest(self.result_shape))]

    def sample_arguments(self) -> list[Array]:
        """The weights keep each layer's sums in the range where its activation bends."""
        arrays = super().sample_arguments()
        for product, (weights, *_) in zip(self.products, self.by_layer(arrays), strict=True):
            weights[...] = weights * np.float32(3 / product.k**0.5)
        return arrays

    def cases(self) -> list[Case]:
        return [replace(case, relative=_RELATIVE_ERRORS[self.element]) for case in super().cases()]

    @property
    def rounds_to_bf16(self) -> bool:
        return self.element == "bf16"

    def canonical(self) -> Self:
        layers = tuple(replace(layer, in_model=None) for layer in self.layers)
        return replace(super().canonical(), layers=layers)

    def without_epilogue(self) -> Self:
        layers = tuple(Layer(layer.width, layer.window) for layer in self.layers)
        return replace(self, layers=layers)

    def plain(self) -> Self:
        return self.without_epilogue()

    @property
    def family(self) -> Hashable:
        windows = (layer.window for layer in self.layers)
        return self.kind, self.element, *(each and (each.kernel, each.stride) for each in windows)

    @property
    def position(self) -> list[float]:
        sizes = self.count, *self.item, *(layer.width for layer in self.layers)
        return list(map(log2, sizes))
