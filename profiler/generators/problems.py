"""Which operations a command works on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..core.errors import ProfilerError
from ..operations.base import KINDS, Operation
from ..operations.matmul import Matmul
from .sweep import Problem, check_count, combinations, comma_list, merged, parse_sizes, parse_slices


@dataclass(frozen=True)
class Shapes:
    """These are the shape flags, as the user typed them."""

    suite: str | None = None
    m: str | None = None
    n: str | None = None
    k: str | None = None
    batch: str | None = None
    dtype: str | None = None
    layout: str | None = None
    slices: str | None = None
    operations: Sequence[Operation] = ()

    @property
    def has_sizes(self) -> bool:
        return any(text is not None for text in (self.m, self.n, self.k, self.batch))


def problems_for(shapes: Shapes, kinds: Sequence[str], default_suite: str) -> list[Problem]:
    """Named operations, suites and sizes add up. Types, layouts and slices override a suite's."""
    from .suites import load_suite

    swept = _from_sizes(shapes, kinds) if shapes.has_sizes else []
    if shapes.suite is not None:
        names = [shapes.suite] if "." in shapes.suite else comma_list(shapes.suite) or [""]
        names = [default_suite if name.lower() == "default" else name for name in names]
        swept += [problem for name in names for problem in load_suite(name)]
    elif not swept and not shapes.operations:
        own_suite = KINDS[kinds[0]].default_suite if len(kinds) == 1 else ""
        swept = [
            each for name in comma_list(own_suite or default_suite) for each in load_suite(name)
        ]
    if not swept and (shapes.dtype or shapes.layout):
        raise ProfilerError(
            "an operation's name holds its types and layout; drop --dtype and --layout."
        )
    swept = _overridden(swept, "dtype", shapes.dtype, lambda op, text: op.with_types(text))
    swept = _overridden(swept, "layout", shapes.layout, lambda op, text: op.with_layout(text))
    problems = [*map(Problem, shapes.operations), *swept]
    if shapes.slices is not None:
        slices = parse_slices(shapes.slices, "--split-k-slices")
        problems = [replace(problem, slices=slices) for problem in problems]
    check_count(len(problems), "the sweep")
    return merged(problems)


def _overridden(
    problems: list[Problem],
    key: str,
    text: str | None,
    change: Callable[[Operation, str], Operation],
) -> list[Problem]:
    """Repeat an operation with each of a flag's values, if its kind has that key."""
    if text is None:
        return problems
    values = comma_list(text.lower()) or [text]
    check_count(len(problems) * len(values), "the sweep")
    return [
        replace(each, operation=change(each.operation, value))
        if key in each.operation.suite_keys
        else each
        for each in problems
        for value in values
    ]


def _from_sizes(shapes: Shapes, kinds: Sequence[str]) -> list[Problem]:
    texts = {label: getattr(shapes, label) for label in ("batch", "m", "n", "k")}
    sizes = {
        label: parse_sizes(text, f"--problem-{label}")
        for label, text in texts.items()
        if text is not None
    }
    # Without a kind, the flags that were given say which are meant.
    kinds = kinds or [
        Matmul.implied_kind(has_batch="batch" in sizes, has_slices=False),
        *([Matmul.implied_kind(has_batch=False, has_slices=True)] if shapes.slices else []),
    ]
    if not set(kinds) & set(Matmul.kinds):
        raise ProfilerError(
            f"a {kinds[0]} is not given by M, N and K. Name it, as in {KINDS[kinds[0]].example}."
        )
    batched = Matmul.implied_kind(has_batch=True, has_slices=False)
    unbatched = {label: values for label, values in sizes.items() if label != "batch"}
    return [
        Problem(operation)
        for kind in Matmul.kinds
        if kind in kinds
        for operation in combinations(kind, sizes if kind == batched else unbatched, "the sweep")
    ]
