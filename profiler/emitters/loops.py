"""Index arithmetic, loops and branches. What is known at emit time is folded away."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ..core.sizes import Polynomial, Size, highest, lowest, ranged
from .builder import Block, Index, variable
from .layouts import Axis

Values = list[str]
Range = tuple[Index, Index]
WORKGROUP_COUNT = "%workgroups"


class Loops(Block):
    """This block is the body of a function on memrefs."""

    loop_end = "}"
    counts_workgroups = False

    def minimum(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return min(left, right)
        return variable(self._binary("minsi", left, right))

    def maximum(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return max(left, right)
        return variable(self._binary("maxsi", left, right))

    def bounded(self, index: Index, low: int, high: int) -> Size:
        """Give an index the range that it is known to be in."""
        return ranged(self.index(index), low, high)

    def ceil_divide(self, index: Index, divisor: int) -> Index:
        return self.divide(index + (divisor - 1), divisor)

    def digits(self, index: Index, sizes: Sequence[Size]) -> list[Index]:
        """Split an index among `sizes`, the outermost first."""
        found: list[Index] = []
        for size in reversed(sizes[1:]):
            outer = self.divide(index, size)
            found.insert(0, index - outer * size)
            index = outer
        return [index, *found] if sizes else []

    def offset(self, axis: Axis, index: Index) -> Index:
        """Return the offset that an index along one axis of a layout leads to."""
        digits = self.digits(index, [size for size, _ in axis])
        return sum(digit * stride for digit, (_, stride) in zip(digits, axis, strict=True))

    @contextmanager
    def when(self, left: Index, right: Index) -> Iterator[None]:
        """Run the body if `left < right`."""
        with self.nested(f"scf.if {self.is_less(left, right)} {{"):
            yield

    def up_to(
        self, size: Size, limit: int, few: Callable[[], None], many: Callable[[], None]
    ) -> None:
        """Run `few` if the size is at most `limit`. Only what its range allows is emitted."""
        if highest(size) <= limit:
            few()
        elif lowest(size) > limit:
            many()
        else:
            self.branch(size, limit + 1, few, many)

    def switch(self, index: Index, values: Sequence[int], emit: Callable[[int], None]) -> None:
        """Call `emit` with the index, which is one of these rising values."""
        if len(values) == 1:
            emit(values[0])
        else:
            rest = partial(self.switch, index, values[:-1], emit)
            self.branch(index, values[-1], rest, partial(emit, values[-1]))

    def divide(self, index: Index, divisor: Size) -> Index:
        if isinstance(index, int) and isinstance(divisor, int):
            return index // divisor
        return index if divisor == 1 else variable(self._binary("divui", index, divisor))

    def look_up(self, table: Sequence[int], place: Index) -> Index:
        if len(set(table)) == 1:
            return table[0]
        kind = f"vector<{len(table)}xi32>"
        vector = self.constant("table", f"dense<{list(table)}> : {kind}")
        entry = self.value("s", f"vector.extract {vector}[{self.index(place)}] : i32 from {kind}")
        return variable(self.value("i", f"arith.index_cast {entry} : i32 to index"))

    def workgroup_count(self) -> Index:
        """The executable defines this ahead of its bindings, whose sizes may depend on it."""
        self.counts_workgroups = True
        return variable(WORKGROUP_COUNT)

    def workgroup_coordinates(self, grid: Sequence[Size]) -> list[Index]:
        """Return this workgroup's place in `grid`, whose last dimension varies fastest."""
        number = self.value("workgroup", "stream.dispatch.workgroup.id[0] : index")
        # The first digit is what is left over, so that an axis of one workgroup folds to 0.
        return self.digits(variable(number), [1, *grid])[1:]

    def share(self, total: Size, parts: Size, part: Index) -> Range:
        """Return the range of one of `parts` near-equal shares of `total`."""
        return self.divide(part * total, parts), self.divide((part + 1) * total, parts)

    def carry(
        self,
        hint: str,
        bounds: tuple[Index, Index, int],
        values: Values,
        value_type: str,
        step_once: Callable[[Index, Values], Values],
    ) -> Values:
        """Emit a loop that threads `values` through `step_once`."""
        start, stop, step = bounds
        span = stop - start
        if isinstance(span, int) and span <= step:
            return step_once(start, values) if span > 0 else values
        counter, header = self._for(hint, start, stop, step)
        arguments = [self.fresh("acc") for _ in values]
        pairs = ", ".join(f"{a} = {v}" for a, v in zip(arguments, values, strict=True))
        results, types = self._results(len(values), value_type)
        with self.nested(
            f"{', '.join(results)} = {header} iter_args({pairs}) -> ({types}){self._body()}",
            self.loop_end,
        ):
            self.line(f"scf.yield {', '.join(step_once(counter, arguments))} : {types}")
        return results

    def count_down(self, count: Index, is_dropped: Callable[[Index], str]) -> Index:
        """Drop the last of `count` things for as long as a test of its number holds, and return how
        many are left."""
        left, before, after = (self.fresh("left") for _ in range(3))
        header = f"{left} = scf.while ({before} = {self.index(count)}) : (index) -> index {{"
        with self.nested(header, ""):
            never, last = self.constant("never", "false"), variable(before) - 1
            (goes_on,) = self.choose((-1, last), "i1", lambda: [is_dropped(last)], [never])
            self.line(f"scf.condition({goes_on}) {before} : index")
        with self.nested(f"}} do {{\n^bb0({after}: index):"):
            self.line(f"scf.yield {self.index(variable(after) - 1)} : index")
        return variable(left)

    @contextmanager
    def loop(self, hint: str, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        span = stop - start
        if isinstance(span, int) and 0 < span <= step:
            yield start
            return
        counter, header = self._for(hint, start, stop, step)
        with self.nested(header + self._body(), self.loop_end):
            yield counter

    @contextmanager
    def blocks(self, hint: str, start: Index, stop: Index, step: int) -> Iterator[Range]:
        """Loop over ranges of `step`, the last of which may be shorter."""
        span = stop - start
        with self.loop(hint, start, stop, step) as begin:
            if isinstance(span, int) and (span <= step or span % step == 0):
                yield begin, begin + min(span, step)
            else:
                yield begin, self.minimum(begin + step, stop)

    def branch(
        self, left: Index, right: Index, less: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        """Run `less` if `left < right`."""
        gap = right - left
        if isinstance(gap, int):
            (less if gap > 0 else otherwise)()
            return
        with self.nested(f"scf.if {self.is_less(left, right)} {{", ""):
            less()
        with self.nested("} else {"):
            otherwise()

    def choose(
        self,
        comparison: tuple[Index, Index],
        value_type: str,
        less: Callable[[], Values],
        otherwise: Values,
    ) -> Values:
        """Give `less()` if the first index is below the second, or else values that exist
        already."""
        gap = comparison[1] - comparison[0]
        if isinstance(gap, int):
            return less() if gap > 0 else otherwise
        results, types = self._results(len(otherwise), value_type)
        header = f"{', '.join(results)} = scf.if {self.is_less(*comparison)} -> ({types}) {{"
        with self.nested(header, ""):
            self.line(f"scf.yield {', '.join(less())} : {types}")
        with self.nested("} else {"):
            self.line(f"scf.yield {', '.join(otherwise)} : {types}")
        return results

    def by_size(self, part: Index, total: int, size: int, emit: Callable[[int], None]) -> None:
        """Call `emit` with the static size of a part of `total`: `size`, or the remainder."""
        whole, remainder = divmod(total, size)
        if whole and remainder:
            self.branch(part, whole, lambda: emit(size), lambda: emit(remainder))
        else:
            emit(remainder or size)

    def _for(self, hint: str, start: Index, stop: Index, step: int) -> tuple[Polynomial, str]:
        name = self.fresh(hint)
        bounds = f"{self.index(start)} to {self.index(stop)} step {self.index(step)}"
        return variable(name), f"scf.for {name} = {bounds}"

    def _body(self) -> str:
        return " {" if self.index_type == "index" else f" : {self.index_type} {{"

    def is_less(self, left: Index, right: Index) -> str:
        return self.value(
            "less", f"arith.cmpi slt, {self.index(left)}, {self.index(right)} : {self.index_type}"
        )

    def _results(self, count: int, value_type: str) -> tuple[Values, str]:
        return [self.fresh("acc") for _ in range(count)], ", ".join([value_type] * count)
