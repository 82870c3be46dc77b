"""A model in linalg, and the programs that are made from it: as it is, or with a plan."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from iree.compiler import ir

from ...backends.registry import backend_of
from ...core.errors import error_context
from ...core.program import Program, with_flags
from ...emitters.guards import KEEP_GUARDS
from ...toolchain.cache import Build
from ...toolchain.compiler import Compiler
from ..graph.graph import Graph
from ..graph.ir import (
    Module,
    Op,
    Value,
    element_of,
    functions_of,
    ops_of_functions,
    parse_file,
    save_bytecode,
)
from ..matching.sites import Site
from ..model import MAIN, Model, Parameters, file_program, lower, simplified
from ..planning.plan import Part, Plan
from ..result import ModelOp
from ..weights import Weights
from .alignment import copy_sliced_operands
from .broadcasts import guard_sizes
from .constants import fold_constants
from .editor import tidied, tidy
from .f64 import f64_flags
from .miscompiled import avoid_miscompilation, separate_pads
from .pieces import put_pieces
from .ranges import guard_ranges, with_known_sizes
from .tables import narrow_tables

DEFAULT = "default"
_HOIST = "--iree-opt-const-expr-hoisting"
OPERATION_MARK = "operation:"
"""This stands in front of an operation's name, where that names a location."""
# With more, a build that is only measured reads its weights from files, to be made sooner.
_MOST_EMBEDDED_BYTES = 8 << 20
_MOST_BYTES_AS_TEXT = 1 << 20
_LARGEST_FOLDED_EARLY = 64
_INPUT_DIALECTS = ("torch", "torch_c", "tm_tensor", "stablehlo", "chlo", "vhlo", "tosa")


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


@dataclass(frozen=True)
class Packaging:
    """How the user wants a model to be built."""

    flags: Sequence[str] = ()
    """The user's own flags apply to every build."""
    parameters: Parameters = ()
    keeps_weights_outside: bool = False
    can_read_files: bool = True
    allows_bytecode: bool = False
    """Text takes two bytes for each byte of the weights that it holds."""


class ModelBuilds:
    """Lowers a model to linalg once, and makes each of its programs from that."""

    def __init__(
        self, model: Model, folder: Path, compiler: Compiler, packaging: Packaging
    ) -> None:
        self.model, self.target = model, compiler.target
        self._folder, self._packaging = folder, packaging
        self._source = folder / "simplified.mlirbc"
        module = _in_linalg(model, folder, compiler)
        avoid_miscompilation(module, model)
        self.weights = Weights([*model.parameters, *packaging.parameters])
        if not model.is_as_written:
            guard_sizes(self._graph_of(module))
        save_bytecode(module, self._source)
        self.elements, self._f64_flags = elements_of(module), f64_flags(module)
        self.weight_bytes = self._source.stat().st_size + sum(
            p.stat().st_size for _, p in model.parameters
        )
        self._prepared: Path | None = None

    def _graph_of(self, module: Module) -> Graph:
        shapes = {name: [each.shape for each in own] for name, own in self.model.entries.items()}
        return Graph(module, self.weights, shapes)

    def graph(self) -> Graph:
        """Return a fresh graph that is ready to be matched."""
        graph = self._graph_of(parse_file(self._prepared or self._source))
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
        """Return the unchanged model's program in each of IREE's modes."""
        program = self._program(parse_file(self._source), "stock", (), (), is_final)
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

    def rewritten(self, graph: Graph, sites: Sequence[Site], plan: Plan, name: str) -> Rewritten:
        """Put the plan's pieces in the place of their sites. This uses the graph up."""
        replaced = {
            place: (site.match, part.config)
            for place, (site, part) in enumerate(zip(sites, plan.parts, strict=True))
            if site.match and part.config and part.is_replaced
        }
        pieces = put_pieces(graph, list(replaced.values()), self.target)
        flags = list(plan.flags)
        if pieces:
            graph = tidied(graph)
            if not fold_constants(graph):
                flags.append(_HOIST)
            narrow_tables(graph := tidied(graph))
            if self.target.backend == "cuda":
                copy_sliced_operands(graph)
            guard_ranges(graph, self.model.entries)
            tidy(graph.module)
        evidence = dict.fromkeys(text for each in pieces for text in each.evidence)
        program = self._program(graph.module, name, flags, list(evidence), True)
        return Rewritten(program, plan, dict(zip(replaced, pieces, strict=True)))

    def _flags(self, flags: Sequence[str]) -> tuple[str, ...]:
        own = with_flags(flags, self._packaging.flags)
        needed = list(self._f64_flags)
        if any("opt-level" in flag for flag in own) and not self.model.is_as_written:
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
        packaging, weights = self._packaging, self.weights
        separate_pads(module)
        if self.model.alias:
            twin = functions_of(module)[MAIN].clone(ir.InsertionPoint(module.body))
            ir.SymbolTable.set_symbol_name(twin, self.model.alias)
        is_large = self.weight_bytes > _MOST_EMBEDDED_BYTES and packaging.can_read_files
        if is_final and packaging.keeps_weights_outside:
            weights.move_to_prepared(module)
        elif is_final or not (is_large or packaging.keeps_weights_outside):
            weights.embed(module)
        path = self._folder / f"{name}.{'mlir' if is_final else 'mlirbc'}"
        files = weights.files_for(module, path.with_name(f"{path.name}.irpa"))
        held_bytes = (
            self._source.stat().st_size if packaging.keeps_weights_outside else self.weight_bytes
        )
        if is_final and not (packaging.allows_bytecode and held_bytes > _MOST_BYTES_AS_TEXT):
            with path.open("wb") as file:
                module.operation.print(
                    file=file, binary=True, enable_debug_info=bool(self.model.node_types)
                )
        else:
            save_bytecode(module, path)
        return replace(file_program(path, self._flags(flags), evidence), parameters=files)


def _in_linalg(model: Model, folder: Path, compiler: Compiler) -> Any:
    """Lower a model. A user's own MLIR is not touched if it is in linalg already."""
    if not model.is_as_written:
        return simplified(lower(model, folder, compiler))
    with error_context(model.name):
        module = parse_file(model.path)
    is_linalg = not any(
        op.name.partition(".")[0] in _INPUT_DIALECTS for op in ops_of_functions(module)
    )
    return module if is_linalg else parse_file(lower(model, folder, compiler))


def elements_of(module: Module) -> set[str]:
    """Return the element types that a module computes in."""
    kinds = [each.attributes["function_type"].value for each in functions_of(module).values()]
    crossing = [each for kind in kinds for each in (*kind.inputs, *kind.results)]
    inside = {
        element_of(v) for op in ops_of_functions(module) for v in op.results if _is_data(op, v)
    }
    return inside | {str(each.element_type) for each in crossing if isinstance(each, ir.ShapedType)}


def _is_data(op: Op, value: Value) -> bool:
    """A stray scalar says nothing of the precision that a model computes in."""
    return op.name.startswith(("hal.tensor.", "linalg.", "iree_linalg_ext.", "tensor.")) and bool(
        getattr(value.type, "rank", 0)
    )


def flag_file(flags: Sequence[str]) -> str:
    """Write flags as `iree-compile @FILE` reads them."""
    return "".join(f"{shlex.quote(flag)}\n" for flag in flags)
