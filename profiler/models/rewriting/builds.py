"""A model in linalg, and the programs that are made from it: as it is, or with a plan."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from iree.compiler import ir

from ...backends.registry import backend_of
from ...core.files import digest_of
from ...core.program import Program, with_flags
from ...core.sizes import Size, Variable, variables_of
from ...emitters import draws
from ...emitters.guards import KEEP_GUARDS
from ...toolchain.cache import Build
from ...toolchain.compiler import Compiler
from ..graph.files import parse_file, save_bytecode
from ..graph.graph import Graph
from ..graph.ir import Module, functions_of
from ..matching.sites import Site
from ..model import MAIN, Model
from ..planning.plan import Part, Plan, replacements
from ..result import ModelOp
from ..weights import Weights
from .alignment import copy_sliced_operands
from .broadcasts import guard_sizes
from .cached_attention import expand_attention_calls
from .constants import fold_constants
from .editor import tidied, tidy
from .f64 import f64_flags
from .found_sizes import with_found_sizes
from .halves import widen_halves
from .joins import guard_steps, in_even_steps, periods_of
from .lowering import computed_elements, in_linalg
from .miscompiled import (
    avoid_miscompilation,
    mend_sines,
    separate_loop_states,
    separate_pads,
    separate_strided_tables,
)
from .packaging import Packager, Packaging
from .pieces import put_pieces
from .ranges import drop_repeated_guards, guard_ranges, with_known_sizes, with_plain_sizes
from .tables import narrow_tables
from .tied_tables import share_tied_tables
from .whole_ops import expand_whole_ops
from .witness import add_witness

DEFAULT = "default"
_HOIST = "--iree-opt-const-expr-hoisting"
OPERATION_MARK = "operation:"
"""This stands in front of an operation's name, where that names a location."""
_LARGEST_FOLDED_EARLY = 64


@dataclass(frozen=True)
class Rewritten:
    program: Program
    plan: Plan
    pieces: Mapping[int, Program] = field(default_factory=dict)
    """Each replaced part has its piece here, by the part's place in the plan."""

    def outcomes(self, build: Build | None) -> list[ModelOp]:
        """Count the parts that are alike. A config is applied if the build shows its evidence."""
        lost = set(build.missing if build and not build.failure else self.program.evidence)
        ops = []
        for place, part in enumerate(self.plan.parts):
            reason = part.reason
            if place in self.pieces and lost.intersection(self.pieces[place].evidence):
                reason = "its config did not reach code generation"
            ops.append(ModelOp(part.name, 1, part.config, not reason, reason, origin=part.origin))
        return [replace(op, count=count) for op, count in Counter(ops).items()]


class ModelBuilds:
    """Lowers a model to linalg once, and makes each of its programs from that."""

    def __init__(
        self, model: Model, folder: Path, compiler: Compiler, packaging: Packaging
    ) -> None:
        self.model, self.target = model, compiler.target
        self._folder, self._packaging = folder, packaging
        self._source = folder / "simplified.mlirbc"
        module = in_linalg(model, folder, compiler)
        self._keeps_sines = self.target.backend == "cpu"
        avoid_miscompilation(module, model, keeps_sines=self._keeps_sines)
        self.weights = Weights([*model.parameters, *packaging.parameters])
        self._steps: Mapping[Variable, Size] = {}
        if not model.keeps_user_mlir:
            guard_sizes(graph := self._graph_of(module))
            if len(model.entries) == 1 and (periods := tuple(periods_of(graph))):
                inputs = [replace(each, periods=periods) for each in model.inputs]
                self.model, self._steps = (
                    replace(model, inputs=inputs),
                    in_even_steps(periods),
                )
        save_bytecode(module, self._source)
        self.elements, self._f64_flags = computed_elements(module), f64_flags(module)
        size = self._source.stat().st_size
        self.weight_bytes = size + sum(path.stat().st_size for _, path in model.parameters)
        has_nodes = bool(model.node_types)
        self._packager = Packager(packaging, self.weights, size, self.weight_bytes, has_nodes)
        self._prepared: Path | None = None

    def _graph_of(self, module: Module, *, is_for_recipes: bool = False) -> Graph:
        shapes = {name: [each.shape for each in own] for name, own in self.model.entries.items()}
        return Graph(module, self.weights, shapes, self._steps, is_for_recipes=is_for_recipes)

    def graph(self) -> Graph:
        """Return a fresh graph that is ready to be matched."""
        if self._prepared:
            return self._graph_of(parse_file(self._prepared), is_for_recipes=True)
        graph = with_known_sizes(self._graph_of(parse_file(self._source)))
        if not self.model.keeps_user_mlir:
            if self.target.backend == "cpu" and self.model.node_types and widen_halves(graph):
                graph = tidied(graph)
            fold_constants(graph, _LARGEST_FOLDED_EARLY)
            graph = with_known_sizes(tidied(graph))
            if (marked := with_found_sizes(graph)) is not graph:
                graph = with_known_sizes(marked)
            if len(variables_of(graph.sizes.integers.values())) > 1:
                graph = with_plain_sizes(graph)
        self._prepared = self._folder / "prepared.mlirbc"
        save_bytecode(graph.module, self._prepared)
        return self._graph_of(graph.module, is_for_recipes=True) if graph.sizes.found else graph

    def stock(self, *, is_final: bool = False) -> dict[str, Program]:
        """Return the unchanged model's program in each of IREE's modes."""
        graph = self._graph_of(parse_file(self._source))
        guard_steps(graph, self.model.inputs)
        guard_ranges(graph, self.model.entries)
        program = self._program(graph.module, "stock", (), (), is_final)
        modes = backend_of(self.target).stock_flags(self.target)
        return {mode: replace(program, flags=self._flags(flags)) for mode, flags in modes.items()}

    def labelled(self, graph: Graph, sites: Sequence[Site]) -> Rewritten:
        """Return IREE's default program, with each operation's name in its ops' locations."""
        with graph.module.context:
            for site in sites:
                for op in site.match.ops if site.match else ():
                    if len(op.regions) and not graph.is_elementwise(op):
                        op.location = ir.Location.name(OPERATION_MARK + site.name, op.location)
        flags = backend_of(self.target).target_flags(self.target)
        program = self._program(graph.module, "labelled", flags, (), False)
        return Rewritten(program, Plan(tuple(flags), tuple(map(Part.at, sites))))

    def rewritten(
        self, graph: Graph, sites: Sequence[Site], plan: Plan, name: str, *, is_final: bool = True
    ) -> Rewritten:
        """Put the plan's pieces in the place of their sites. The graph is invalid afterwards."""
        replaced = replacements(sites, plan)
        pieces = put_pieces(graph, list(replaced.values()), self.target)
        flags = list(plan.flags)
        if pieces:
            graph = tidied(graph)
            if not fold_constants(graph):  # IREE hoists what our interpreter could not fold.
                flags.append(_HOIST)
            graph = tidied(graph)
            if self.target.backend == "cpu" and share_tied_tables(graph):
                graph = tidied(graph)
            narrow_tables(graph)
            if self.target.backend == "cuda":
                copy_sliced_operands(graph)
        guard_steps(graph, self.model.inputs)
        guard_ranges(graph, self.model.entries)
        if pieces:
            tidy(graph.module)
            drop_repeated_guards(graph.module)
        evidence = dict.fromkeys(text for each in pieces for text in each.evidence)
        program = self._program(graph.module, name, flags, list(evidence), is_final)
        return Rewritten(program, plan, dict(zip(replaced, pieces, strict=True)))

    def _flags(self, flags: Sequence[str]) -> tuple[str, ...]:
        own = with_flags(flags, self._packaging.flags)
        needed = list(self._f64_flags)
        if any("opt-level" in flag for flag in own) and not self.model.keeps_user_mlir:
            needed.append(KEEP_GUARDS)
        return with_flags(backend_of(self.target).model_flags(own), [*needed, *own])

    def _program(
        self,
        module: Module,
        name: str,
        flags: Sequence[str],
        evidence: Sequence[str],
        is_final: bool,
    ) -> Program:
        if self._keeps_sines:
            mend_sines(module)
        separate_loop_states(module)
        expand_whole_ops(module, self.weights)
        expand_attention_calls(module)
        separate_pads(module)
        separate_strided_tables(module)
        if draws.IS_HELD in ir.SymbolTable(module.operation):
            parsed = ir.Module.parse(draws.HOLD, module.context)
            parsed.body.operations[0].clone(ir.InsertionPoint(module.body))
        if self.model.cuts:
            add_witness(module, self.model.cuts)
        if self.model.alias:
            twin = functions_of(module)[MAIN].clone(ir.InsertionPoint(module.body))
            ir.SymbolTable.set_symbol_name(twin, self.model.alias)
        path = self._folder / f"{name}.{'mlir' if is_final else 'mlirbc'}"
        write = self._packager.write_final if is_final else self._packager.write_for_timing
        files = write(module, path)
        program = Program(digest_of(path), MAIN, self._flags(flags), tuple(evidence), file=path)
        return replace(program, parameters=files)
