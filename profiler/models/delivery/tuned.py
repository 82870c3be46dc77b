"""A finished build of a model, and what each of its dispatches computes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from math import nan

from ...core.errors import ProfilerError
from ...core.program import Program
from ...measure.kernel import Kernel
from ...results.tuned_json import Entry, TunedEntry
from ...runtime.description import DescribedDispatch
from ...toolchain.cache import Build
from ...toolchain.compiler import Compiler
from ..builds import OPERATION_MARK, ModelBuilds, Placed
from ..contest import DEFAULT, TUNED
from ..matching.sites import find_sites
from ..model import MAIN, Model, refusal
from ..plan import NO_RECIPE, Configs, best_plan
from ..result import ModelResult
from ..signature import ranges_of
from .description import described_sizes

_MOST_NODES = 12


@dataclass(frozen=True)
class TunedModel:
    result: ModelResult
    kernel: Kernel
    program: Program
    dispatches: Mapping[str, DescribedDispatch]
    entries: Sequence[TunedEntry] = ()


def described_dispatches(
    model: Model, build: Build, placed: Sequence[Placed]
) -> dict[str, DescribedDispatch]:
    """By the labels of our pieces, or the marks in the locations of IREE's own dispatches."""
    ranges, by_label = ranges_of(chain(*model.entries.values())), defaultdict(list)
    for each in placed:
        by_label[each.piece.function if each.piece else OPERATION_MARK + each.op.name].append(each)
    found = {}
    for name, labels in build.dispatches.items():
        own = next((by_label[label] for label in labels if label in by_label), [])
        nodes = [n for n in chain(*(each.nodes for each in own), labels) if n in model.node_types]
        found[name] = described = DescribedDispatch(nodes=list(dict.fromkeys(nodes))[:_MOST_NODES])
        if own and (operation := own[0].operation):
            config = own[0].op.config
            described.operation, described.sizes = (
                operation.name,
                described_sizes(operation, ranges),
            )
            described.config = config.to_dict() if config and own[0].piece else None
    return found


def untimed_build(builds: ModelBuilds, compiler: Compiler, entries: Sequence[Entry]) -> TunedModel:
    """With the stored winners, and else the cost model's configs. Nothing is run."""
    graph, configs = builds.graph(), Configs(builds.target, entries, guesses=True)
    plan = best_plan(find_sites(graph, configs.rating), configs, NO_RECIPE)
    rewritten = builds.rewritten(graph, plan, is_final=True)
    (build,) = compiler.build([program := rewritten.program])
    if build.failure:
        raise ProfilerError(f"{builds.model.name}: {refusal(builds.model, build.reason)}")
    note = "nothing was run, so the build is neither verified nor timed"
    ops = tuple(rewritten.outcomes(build.missing))
    result = ModelResult(
        builds.target, TUNED, nan, DEFAULT, None, None, ops, {}, program.flags, 0, 0, notes=(note,)
    )
    kernel = Kernel(compiler.cache.path(build), MAIN, parameters=program.parameters)
    return TunedModel(
        result, kernel, program, described_dispatches(builds.model, build, rewritten.placed)
    )
