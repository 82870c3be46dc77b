"""A model in linalg, and the programs that are made from it: as it is, or with a plan."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from iree.compiler import ir

from ..backends.registry import backend_of
from ..core.errors import error_context
from ..core.program import Program, with_flags
from ..operations.base import Operation
from ..recipes.programs import KEEP_F64
from ..toolchain.compiler import Compiler
from .graph.graph import Graph
from .graph.ir import (
    Module,
    Op,
    Value,
    element_of,
    functions_of,
    ops_of_functions,
    parse_file,
    save_bytecode,
)
from .matching.sites import Site
from .model import MAIN, Model, Parameters, file_program, lower, simplified
from .plan import Plan
from .result import ModelOp
from .rewriting.constants import fold_constants
from .rewriting.editor import tidied, tidy
from .rewriting.miscompiled import avoid_false_rotations
from .rewriting.pieces import put_pieces
from .rewriting.ranges import guard_ranges, with_known_sizes
from .rewriting.tables import narrow_tables
from .weights import Weights

HOIST = "--iree-opt-const-expr-hoisting"
OPERATION_MARK = "operation:"
"""In front of an operation's name, where that names a location."""
WEIGHTS_FILE, MLIR_FILE = "weights.irpa", "tuned_model.mlir"
# With more, a build that is only measured reads its weights from files, to be made sooner.
_MOST_EMBEDDED_BYTES = 8 << 20
_LARGEST_FOLDED_EARLY = 64
_INPUT_DIALECTS = ("torch", "torch_c", "tm_tensor", "stablehlo", "chlo", "vhlo", "tosa")


@dataclass(frozen=True)
class Placed:
    """A site, and what was put there."""

    op: ModelOp
    operation: Operation | None
    nodes: tuple[str, ...]
    piece: Program | None = None


@dataclass(frozen=True)
class Rewritten:
    program: Program
    placed: Sequence[Placed]

    def outcomes(self, missing: Sequence[str]) -> list[ModelOp]:
        dropped, lost = "its config did not reach code generation", set(missing)
        ops = (
            replace(each.op, applied=False, reason=dropped)
            if each.piece and lost.intersection(each.piece.evidence)
            else each.op
            for each in self.placed
        )
        return [replace(op, count=count) for op, count in Counter(ops).items()]


@dataclass(frozen=True)
class Packaging:
    flags: Sequence[str] = ()
    """The user's own, for every build."""
    parameters: Parameters = ()
    """The user's own."""
    keeps_weights_outside: bool = False
    can_read_files: bool = True


class ModelBuilds:
    def __init__(
        self, model: Model, folder: Path, compiler: Compiler, packaging: Packaging
    ) -> None:
        self.model, self._folder, self._packaging, self.target = (
            model,
            folder,
            packaging,
            compiler.target,
        )
        self._source = folder / "simplified.mlirbc"
        module = _in_linalg(model, folder, compiler)
        avoid_false_rotations(module)
        save_bytecode(module, self._source)
        self.weights = Weights([*model.parameters, *packaging.parameters])
        self.elements = elements_of(module)
        self.weight_bytes = self._source.stat().st_size + sum(
            p.stat().st_size for _, p in model.parameters
        )
        self._prepared: Path | None = None

    def graph(self) -> Graph:
        """A new one, which is ready to be matched."""
        shapes = {name: [each.shape for each in own] for name, own in self.model.entries.items()}
        graph = Graph(parse_file(self._prepared or self._source), self.weights, shapes)
        if self._prepared:
            return graph
        graph = with_known_sizes(graph)
        if not self.model.is_as_written:
            fold_constants(graph, _LARGEST_FOLDED_EARLY)
            graph = with_known_sizes(tidied(graph))
        self._prepared = self._folder / "prepared.mlirbc"
        save_bytecode(graph.module, self._prepared)
        return graph

    def stock(self, *, is_final: bool = False) -> dict[str, Program]:
        """By IREE's mode."""
        program = self._program(parse_file(self._source), "stock", (), (), is_final)
        modes = backend_of(self.target).stock_flags(self.target)
        return {mode: replace(program, flags=self._flags(flags)) for mode, flags in modes.items()}

    def labelled(self, graph: Graph, sites: Sequence[Site]) -> Program:
        """IREE's default, with each operation's name in the location of its ops."""
        with graph.module.context:
            for site in sites:
                for op in site.match.ops if site.match else ():
                    if len(op.regions) and not graph.is_elementwise(op):
                        op.location = ir.Location.name(OPERATION_MARK + site.name, op.location)
        return self._program(
            graph.module, "labelled", backend_of(self.target).target_flags(self.target), (), False
        )

    def rewritten(self, graph: Graph, plan: Plan, *, is_final: bool) -> Rewritten:
        """This uses the graph up."""
        ours = [c for c in plan.choices if c.config and not c.config.is_stock]
        configs = [(c.site.match, c.config) for c in ours if c.site.match and c.config]
        pieces = dict(zip(map(id, ours), put_pieces(graph, configs, self.target), strict=True))
        placed = [
            Placed(
                ModelOp(c.site.name, 1, c.config, not c.reason, c.reason, origin=c.origin),
                c.site.match.operation if c.site.match else None,
                c.site.nodes,
                pieces.get(id(c)),
            )
            for c in plan.choices
        ]
        flags = list(plan.flags)
        if ours:
            graph = tidied(graph)
            flags += [] if fold_constants(graph) else [HOIST]
            narrow_tables(graph := tidied(graph))
            guard_ranges(graph, self.model.entries)
            tidy(graph.module)
        evidence = dict.fromkeys(text for each in pieces.values() for text in each.evidence)
        return Rewritten(
            self._program(graph.module, "draft", flags, list(evidence), is_final), placed
        )

    def _flags(self, flags: Sequence[str]) -> tuple[str, ...]:
        own = with_flags(flags, self._packaging.flags)
        return with_flags(
            backend_of(self.target).model_flags(own),
            [KEEP_F64] * ("f64" in self.elements) + list(own),
        )

    def _program(
        self,
        module: Module,
        name: str,
        flags: Sequence[str],
        evidence: Sequence[str],
        is_final: bool,
    ) -> Program:
        packaging, weights = self._packaging, self.weights
        if self.model.alias:
            twin = functions_of(module)[MAIN].clone(ir.InsertionPoint(module.body))
            ir.SymbolTable.set_symbol_name(twin, self.model.alias)
        is_large = self.weight_bytes > _MOST_EMBEDDED_BYTES and packaging.can_read_files
        if is_final and packaging.keeps_weights_outside:
            weights.move_to_prepared(module)
        elif is_final or not (is_large or packaging.keeps_weights_outside):
            weights.embed(module)
        files = weights.files_for(
            module, self._folder / (WEIGHTS_FILE if is_final else f"{name}.irpa")
        )
        path = self._folder / (MLIR_FILE if is_final else f"{name}.mlirbc")
        if is_final:
            with path.open("wb") as file:
                module.operation.print(
                    file=file, binary=True, enable_debug_info=bool(self.model.node_types)
                )
        else:
            save_bytecode(module, path)
        return replace(file_program(path, self._flags(flags), evidence), parameters=files)


def _in_linalg(model: Model, folder: Path, compiler: Compiler) -> Any:
    """A user's own MLIR is not touched if it is in linalg already."""
    if not model.is_as_written:
        return simplified(lower(model, folder, compiler))
    with error_context(model.name):
        module = parse_file(model.path)
    is_linalg = not any(
        op.name.partition(".")[0] in _INPUT_DIALECTS for op in ops_of_functions(module)
    )
    return module if is_linalg else parse_file(lower(model, folder, compiler))


def elements_of(module: Module) -> set[str]:
    """The types that it computes in."""
    return {element_of(v) for op in ops_of_functions(module) for v in op.results if _is_data(op, v)}


def _is_data(op: Op, value: Value) -> bool:
    """Stray f64 scalars are best demoted, as IREE does by default."""
    return op.name.startswith(("hal.tensor.", "linalg.", "iree_linalg_ext.", "tensor.")) and bool(
        getattr(value.type, "rank", 0)
    )


def flag_file(flags: Sequence[str]) -> str:
    """For `iree-compile @FILE`."""
    return "".join(f"{shlex.quote(flag)}\n" for flag in flags)
