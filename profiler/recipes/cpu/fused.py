"""The `fused` recipe: a chain's layers take turns on a few rows, which never leave the cache.

A depthwise layer reads a ring of the last rows that the layer before it made. Only the rows at the
border between two workgroups are made twice.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product

from ...core.arithmetic import round_up
from ...core.elements import BYTES
from ...core.sizes import Size, count_of, highest, ranged
from ...core.target import Target
from ...emitters.builder import Function, Index, Tensor
from ...emitters.epilogue import Operands
from ...emitters.vectors import Buffer
from ...operations.chain import Chain
from ...operations.conv import Conv
from ...operations.matmul import Matmul
from ...operations.product import Product
from ...operations.window import Sliding
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch
from .channelwise.kernel import SlidingKernel
from .channelwise.recipe import Channelwise
from .gemm.base import problem_of_tile
from .gemm.cost_model import CostModel
from .gemm.nest import MultiplyStrip, emit_nest
from .gemm.workgroup import Workgroup
from .loop_kernel import LoopKernel, Nested
from .microkernels import MICRO, micro_kernel, worth_trying
from .microkernels.base import MicroKernel
from .sharing import Axis, Sharing
from .sinks.partial_sums import PartialSums
from .sources.matrix import MatrixRows
from .sources.panels import StreamedPanels, with_weights_packed

_FIRST, _LAST = "", "out_"
"""The knobs of a first and of a last pointwise layer begin so."""
# With fewer rows to a thread, making those at its borders twice costs more than fusing saves.
_FEWEST_ROWS_A_THREAD = 7


class FusedLayers(Recipe[Chain]):
    name = "fused"
    help = "explicit loops in which the layers take turns on a few rows"
    backend = "cpu"
    operation_type = Chain
    knobs = (
        Knob("mr", "the first layer's register tile has {} rows", highest=32),
        Knob("nr", "and {} columns", highest=256),
        Knob("pixels", "the depthwise layer's register tile has {} pixels", highest=32),
        Knob("vectors", "and {} vectors of channels", highest=16),
        Knob("out_mr", "the last layer's register tile has {} rows", highest=32),
        Knob("out_nr", "and {} columns", highest=256),
        Knob("strip", "two pointwise layers take turns on {} rows"),
        Knob("prefetch", "the input and the result are fetched ahead", highest=1, is_minor=True),
        Knob("gm", "{} workgroups share the rows"),
        MICRO,
    )
    takes_ranges = True

    def space(self, operation: Chain, target: Target, slices: int) -> Iterable[Candidate]:
        for micro in _micro_kernels(operation, target):
            yield from self._space_of(operation, target, micro)

    def _space_of(
        self, operation: Chain, target: Target, micro: MicroKernel
    ) -> Iterable[Candidate]:
        widest = BYTES[operation.element] * max(layer.width for layer in operation.layers[:-1])
        limits = (target.cache_bytes[1] // share // widest for share in (8, 4))
        strips = [0] if operation.sliding else [round_up(max(n, 1), 24) for n in limits]
        for rank, strip in enumerate(strips):
            for tiles in product(*_tiles_by_layer(operation, micro, strip)):
                knobs = {knob: value for each in tiles for knob, value in each.config.knobs}
                cycles = sum(each.cost for each in tiles) * (1 + 0.01 * rank)
                for grid, time in _sharing(operation, target).options():
                    for prefetch in (1, 0):
                        config = Config.of(
                            self.name, **knobs, **grid, strip=strip, micro=micro.knob
                        )
                        cost = cycles * time * (1.01 - 0.01 * prefetch)
                        yield Candidate(config.but(prefetch=prefetch), cost)

    def is_worth_guessing(self, operation: Chain, target: Target) -> bool:
        """Fusing pays where the weights stay in L2, and what lies between the layers would not."""
        if all(micro.lhs != operation.element for micro in _micro_kernels(operation, target)):
            return False  # Apart, the layers widen each operand once.
        if operation.sliding and operation.sliding.is_dynamic:
            operation = operation.at(operation.spread_sizes(3)[1])
        size = BYTES[operation.element]
        first, *between, last = (highest(count_of(shape)) * size for shape in operation.shapes)
        weights, l2 = sum(each.bytes for each in operation.inputs[1:]), target.cache_bytes[1]
        rows = operation.count * (operation.sliding.window.output[0] if operation.sliding else 1)
        is_shared_well = target.threads == 1 or rows >= _FEWEST_ROWS_A_THREAD * target.threads
        is_large = max(between) > max(l2 // 2, min(first, last))
        return is_large and weights <= l2 // 2 and is_shared_well

    def problem(self, dispatch: Dispatch[Chain], target: Target) -> str:
        chain, config = dispatch.operation, dispatch.config
        needed = ["pixels", "vectors"] if chain.sliding else ["strip"]
        prefixes = [prefix for prefix in _prefixes(chain) if prefix is not None]
        needed += [prefix + knob for prefix in prefixes for knob in ("mr", "nr")]
        if missing := [knob for knob in needed if not config[knob]]:
            return f"it lacks {', '.join(missing)}"
        micro = micro_kernel(chain.element, target, config)
        if not _takes_whole_words(micro, chain):
            return f"{micro.name} needs depths that are multiples of {micro.depth}"
        return max(problem_of_tile(_nest(config, prefix, 1, 1), micro) for prefix in prefixes)

    def emit(
        self, function: Function, dispatch: Dispatch[Chain], target: Target, given: Operands
    ) -> list[Tensor]:
        return _Kernel(function, dispatch, target, given).emit(function)


def _takes_whole_words(micro: MicroKernel, chain: Chain) -> bool:
    return all(each.k % micro.depth == 0 for each in chain.products if isinstance(each, Matmul))


def _micro_kernels(chain: Chain, target: Target) -> list[MicroKernel]:
    return [m for m in worth_trying(chain.element, target) if _takes_whole_words(m, chain)]


def _prefixes(chain: Chain) -> list[str | None]:
    """Give each pointwise layer the prefix of its knobs, and a depthwise one None."""
    layers = enumerate(chain.layers)
    return [None if layer.window else _LAST if place else _FIRST for place, layer in layers]


def _sharing(chain: Chain, target: Target) -> Sharing:
    rows, repeated = chain.size("count"), 0.0
    if sliding := chain.sliding:
        window, rows = sliding.window, rows * sliding.output[0]
        if not chain.layers[0].window:
            border = max(0, window.span[0] - window.stride[0]) / (chain.count * window.size[0])
            repeated = border * chain.products[0].flops / chain.flops
    return Sharing(target, chain.flops / 2, Axis("gm", rows, repeated=repeated))


def _tiles_by_layer(chain: Chain, micro: MicroKernel, strip: int) -> Iterable[list[Candidate]]:
    """List each layer's best register tiles, with their cycles in the whole operation."""
    alone = micro.on_threads(1)
    for layer, prefix, shape in zip(chain.products, _prefixes(chain), chain.shapes, strict=False):
        if isinstance(layer, Conv):
            found = sorted(Channelwise().space(layer, alone.target, 1), key=lambda c: c.cost)[:2]
            tiles = ({"pixels": c.config["mr"], "vectors": c.config["vectors"]} for c in found)
            yield [
                Candidate(Config.of("fused", **k), c.cost)
                for k, c in zip(tiles, found, strict=True)
            ]
            continue
        rows = _rows_of_strip(chain, strip) if strip else shape[2]
        model = CostModel(_matmul(layer, rows), alone)
        scale = layer.m / model.operation.m
        yield [
            Candidate(
                Config.of("fused", **{f"{prefix}mr": mr, f"{prefix}nr": nr}),
                model.fma_cycles(mr, nr) * scale,
            )
            for mr, nr in model.register_tiles(3)
        ]


def _rows_of_strip(chain: Chain, strip: int, name: str = "%rows") -> Size:
    """A workgroup's rows are cut into even strips, so their count is known only at run time."""
    return ranged(name, 1, min(strip, chain.count))


def _matmul(layer: Product, rows: Size) -> Matmul:
    sizes = {"m": rows, "n": layer.n, "k": layer.k}
    return Matmul.sized("matmul", **sizes, input_type=layer.input_type, constant_weights=True)


def _nest(config: Config, prefix: str, n: int, k: int) -> Config:
    """The weights stay in cache, so they are one block."""
    tile = {"mr": config[f"{prefix}mr"], "nr": config[f"{prefix}nr"], "kr": 8 if k >= 8 else 1}
    return Config.of("blocked", **tile, nc=n, kc=k, pack="rhs")


class _OneStrip(MatrixRows):
    def __init__(self, workgroup: Workgroup, origin: Index) -> None:
        super().__init__(workgroup)
        self._origin = origin

    def each_strip(self, multiply: MultiplyStrip) -> None:
        multiply(self.workgroup.lhs, 0, self._origin, self.workgroup.m)


class _FromRing(SlidingKernel):
    def line_of(self, image: Index, place: Sequence[Index]) -> Index:
        return self.code.digits(place[0], [0, self.window.span[0]])[1]


class _Kernel(LoopKernel):
    def __init__(
        self, function: Function, dispatch: Dispatch[Chain], target: Target, given: Operands
    ) -> None:
        self._chain, config = dispatch.operation, dispatch.config
        self._micro, self._target = micro_kernel(self._chain.element, target, config), target
        self._layers, self._operands = self._chain.products, list[Operands]()
        for place, own in enumerate(self._chain.operands_by_layer(given)):
            if not self._chain.layers[place].window:
                packing = self._pointwise(config, place, 1)
                own = with_weights_packed(function, packing, self._micro, own)
            self._operands.append(own)
        constants = [each for own in self._operands for each in (own.rhs, *own.fused)]
        tensors = given.lhs, *constants[: len(constants) - len(given.fused)]
        *pixels, width = self._chain.result_shape
        sharing, sizes = _sharing(self._chain, target), (1, count_of(pixels), width)
        whole = replace(given, tensors=tensors)
        super().__init__(self._micro.code, config, sharing, whole, sizes, "f32")

    def emit(self, function: Function) -> list[Tensor]:
        if sliding := self._chain.sliding:
            self._by_rows_of_images(sliding)
        else:
            self._by_strips()
        return self.call(function, self._chain.result_shape)

    def _by_strips(self) -> None:
        code, chain, strip = self.code, self._chain, self.config["strip"]
        hidden = self.scratch(min(strip, chain.count) * chain.layers[0].width, chain.element)
        start, stop = self.share(chain.size("count"))
        strips = code.ceil_divide(stop - start, strip)
        with code.loop("strip", 0, strips) as number:
            first, last = code.share(stop - start, strips, number)
            rows = _rows_of_strip(chain, strip, code.index(last - first))
            self._multiply(0, self.inputs[0] + (start + first) * chain.item[0], rows, hidden, 0)
            self._multiply(1, hidden, rows, self.result, start + first)

    def _by_rows_of_images(self, sliding: Sliding) -> None:
        code, images, layers, window = self.code, sliding.images, self._chain.layers, sliding.window
        (height, width), span, step = sliding.output, window.span[0], window.stride[0]
        expands, projects = not layers[0].window, not layers[-1].window
        source = self.inputs[0]
        if expands:
            source = self.scratch(span * sliding.size[1] * window.channels, source.element)
        start, stop = self.share(images * height)
        with code.loop("row", start, stop) as row:
            if expands:
                image, y = code.digits(row, [images, height])
                # The ring has some of the window's rows, unless this is a first row.
                kept = code.minimum(code.minimum(y, row - start), 1) * max(0, span - step)
                top = y * step - window.padding[0]
                self._expand(sliding, image, (top + kept, top + span), source)
            line = width * window.channels
            slid = self.scratch(line, source.element) if projects else self.result + row * line
            config = Config.of("channelwise", mr=self.config["pixels"])
            (depthwise,) = (layer for layer in self._layers if isinstance(layer, Conv))
            dispatch = Dispatch(depthwise, config.but(vectors=self.config["vectors"]))
            given = self._nested(expands, source, slid + -row * line)
            kernel = _FromRing if expands else SlidingKernel
            kernel(self._target, dispatch, given, "f32").slide_along(row)
            if projects:
                self._multiply(len(layers) - 1, slid, width, self.result, row * width)

    def _expand(self, sliding: Sliding, image: Index, rows: Sequence[Index], ring: Buffer) -> None:
        code, (height, width) = self.code, sliding.size
        with code.loop("line", code.maximum(rows[0], 0), code.minimum(rows[1], height)) as line:
            source = self.inputs[0] + (image * height + line) * width * self._chain.item[-1]
            slot = code.digits(line, [0, sliding.window.span[0]])[1]
            self._multiply(0, source, width, ring, slot * width)

    def _pointwise(self, config: Config, place: int, rows: Size) -> Dispatch[Matmul]:
        layer = self._layers[place]
        nest = _nest(config, _LAST if place else _FIRST, layer.n, layer.k)
        return Dispatch(_matmul(layer, rows), nest.but(prefetch=config["prefetch"]))

    def _multiply(self, place: int, source: Buffer, rows: Size, result: Buffer, row: Index) -> None:
        """Apply a pointwise layer to some rows, and store them from that row of the result on."""
        dispatch = self._pointwise(self.config, place, rows)
        workgroup = Workgroup(self._micro, dispatch, self._nested(place, source, result))
        emit_nest(_OneStrip(workgroup, row), StreamedPanels(workgroup), PartialSums(workgroup))

    def _nested(self, place: int, source: Buffer, result: Buffer) -> Nested:
        own = self._operands[place]
        return Nested(own.tensors, own.epilogue, own.fused, host=self, source=source, result=result)
