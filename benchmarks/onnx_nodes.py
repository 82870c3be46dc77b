"""Runs ONNX's node tests through `tune_model` and `load`, and prints a table of the outcomes.

Many cases share one build, since starting the compiler costs more than most of them. A build that
fails is split until its culprit stands alone. A case that was right is not built again until its
imported module or the code after the importer changes.
"""

import argparse
import random
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache
from hashlib import sha256
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import onnxruntime
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import profiler
from profiler.core.arrays import NUMPY_TYPES
from profiler.core.child import ChildError
from profiler.core.errors import ProfilerError, summary_of
from profiler.core.helper import Helper
from profiler.models.importers.onnx.program import import_model
from profiler.models.signature import Sizes

OUTCOMES = ("right", "refused", "wrong", "crashed")
_PATIENCE_SECONDS = 900
# These expect the very draws of NumPy's generator.
_RANDOM = re.compile("test_(bernoulli.*|training_dropout(_default)?(_mask)?)")
# This averages over taps past the padding, as neither ONNX Runtime nor PyTorch does. It is held to
# ONNX Runtime's values, as every build is.
_DISPUTED = "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# The suite's own tolerance is below one unit in the last place of these types.
_HALF_TOLERANCES = {"float16": 2**-9, "bfloat16": 2**-6}
_SMALLEST_ERROR = 1e-6
"""An error below this share of an output's largest element is allowed anywhere in it."""


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: list[np.ndarray]
    expected: list[np.ndarray]
    rtol: float = 1e-3
    atol: float = 1e-7
    dims: dict[str, tuple[int, int]] = field(default_factory=dict)


Outcome = tuple[Case, str, str]
"""A case, one of OUTCOMES, and the reason if it is not right."""


def ordinary_cases() -> Iterator[Case]:
    """Yields the cases whose inputs and outputs are tensors of types that a call can pass."""
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    for test in tests:
        inputs, expected = ([_as_array(x) for x in part] for part in test.data_sets[0])
        graph = test.model.graph
        are_tensors = all(v.type.HasField("tensor_type") for v in (*graph.input, *graph.output))
        if (
            are_tensors
            and not _RANDOM.fullmatch(test.name)
            and all(x.dtype in NUMPY_TYPES.values() for x in (*inputs, *expected))
        ):
            if test.name.endswith(_DISPUTED):
                session = onnxruntime.InferenceSession(test.model.SerializeToString())
                expected = session.run(None, {graph.input[0].name: inputs[0]})
            name = test.name.removeprefix("test_")
            yield Case(name, test.model, inputs, expected, test.rtol, test.atol)


def _as_array(value: object) -> object:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)


def with_constants(case: Case) -> Case:
    """Make constants of the small inputs after the first, as exporters write axes and shapes."""
    model, inputs = onnx.ModelProto(), []
    model.CopyFrom(case.model)
    del model.graph.input[:]
    for place, (value, array) in enumerate(zip(case.model.graph.input, case.inputs, strict=True)):
        if place and array.ndim < 2:
            model.graph.initializer.append(numpy_helper.from_array(array, value.name))
        else:
            model.graph.input.append(value)
            inputs.append(array)
    return replace(case, model=model, inputs=inputs)


def with_dynamic_size(case: Case) -> Case:
    """Make the first input's first long axis dynamic, and the same axis of its like."""
    case, name = with_constants(case), f"{case.name}_n"
    shape = case.inputs[0].shape if case.inputs else ()
    if (axis := next((a for a, size in enumerate(shape) if size > 1), None)) is None:
        return case
    for value, array in zip(case.model.graph.input, case.inputs, strict=True):
        if array.shape[: axis + 1] == shape[: axis + 1]:
            value.type.tensor_type.shape.dim[axis].dim_param = name
    return replace(case, dims={name: (1, shape[axis] + 3)})


def prefixed(case: Case) -> onnx.GraphProto:
    """Put the case's name in front of every name in its graph and subgraphs."""
    graph = onnx_ir.from_proto(deepcopy(case.model.graph))  # It would rename the weights in place.
    for each in (graph, *graph.subgraphs()):
        results = (value for node in each for value in node.outputs if value.name)
        for value in {*each.inputs, *each.initializers.values(), *results}:
            value.name = f"{case.name}/{value.name}"
    for place, node in enumerate(graph.all_nodes()):
        node.name = f"{case.name}/{place}"
    return onnx_ir.to_proto(graph)


def joined(cases: Sequence[Case]) -> onnx.ModelProto:
    graph = onnx.GraphProto()
    for case in cases:
        graph.MergeFrom(prefixed(case))
    first = cases[0].model
    return helper.make_model(graph, opset_imports=first.opset_import, ir_version=first.ir_version)


def build_and_call(path: Path, dims: dict, inputs: list[np.ndarray]) -> list[np.ndarray] | str:
    """Return the outputs, or the message with which the build was refused."""
    places = {"generated_dir": path.parent, "output_dir": path.parent / "out"}
    try:
        result = profiler.tune_model(path, device="cpu", budget=0, dims=dims, **places)
    except ProfilerError as error:
        return str(error).removeprefix(f"{path}: ")
    outputs = result.load()(*inputs)
    return [np.array(each) for each in (outputs if isinstance(outputs, list) else [outputs])]


def difference(case: Case, outputs: Sequence[np.ndarray]) -> str:
    for own, wanted in zip(outputs, case.expected, strict=True):
        if (own.shape, own.dtype) != (wanted.shape, wanted.dtype):
            return f"{own.dtype}{list(own.shape)} for {wanted.dtype}{list(wanted.shape)}"
        is_same = own == wanted
        if wanted.dtype.kind not in "iub":
            rtol = max(case.rtol, _HALF_TOLERANCES.get(wanted.dtype.name, 0))
            own, wanted = own.astype(float), wanted.astype(float)
            floor = _SMALLEST_ERROR * abs(wanted[np.isfinite(wanted)]).max(initial=0)
            is_same = np.isclose(own, wanted, rtol, max(case.atol, floor), equal_nan=True)
        if not is_same.all():
            return f"{own[~is_same][:4]} for {wanted[~is_same][:4]}"
    return ""


def run_together(cases: Sequence[Case], worker: Helper) -> Iterator[Outcome]:
    dims = {name: sizes for case in cases for name, sizes in case.dims.items()}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(joined(cases), path := Path(folder, "model.onnx"))
        inputs, failure = [x for case in cases for x in case.inputs], "refused"
        try:
            result = worker.call(_PATIENCE_SECONDS, build_and_call, path, dims, inputs)
        except (ChildError, ProfilerError) as error:
            result, failure = summary_of(error), "crashed"
    if isinstance(result, list):
        outputs = iter(result)
        for case in cases:
            problem = difference(case, [next(outputs) for _ in case.expected])
            yield case, "wrong" if problem else "right", problem
    elif len(cases) == 1:
        yield cases[0], failure, result
    elif culprit := next((c for c in cases if re.search(f"['\"]{c.name}/", result)), None):
        yield culprit, failure, result
        yield from run_together([case for case in cases if case is not culprit], worker)
    else:
        yield from run_together(cases[: len(cases) // 2], worker)
        yield from run_together(cases[len(cases) // 2 :], worker)


def key_of(case: Case) -> str:
    """Imports the case in this process, which finds most refusals without a build. Returns a digest
    of all that its outcome depends on."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(case.model, path := Path(folder, "model.onnx"))
        imported = import_model(path, path.parent, Sizes(case.dims), None, (), ())
        files = [imported.path, *(file for _, file in imported.parameters)]
        arrays = [each.tobytes() for each in (*case.inputs, *case.expected)]
        return sha256(b"".join([_builder(), *map(Path.read_bytes, files), *arrays])).hexdigest()


@cache
def _builder() -> bytes:
    """Return a digest of the code that comes after the importer."""
    files = sorted(Path(profiler.__file__).parent.rglob("*.py"))
    code = [file.read_bytes() for file in files if "importers" not in file.parts]
    return sha256(b"".join([version("iree-base-compiler").encode(), *code])).digest()


def run(cases: Sequence[Case], batch: int, passed: Path) -> Iterator[Outcome]:
    """`passed` is a folder with an empty file for the key of each case that has been right."""
    groups, keys = defaultdict(list), {}
    passed.mkdir(parents=True, exist_ok=True)
    for case in cases:
        try:
            keys[case.name] = key_of(case)
        except Exception as error:
            yield (
                case,
                "refused" if isinstance(error, ProfilerError) else "crashed",
                summary_of(error),
            )
            continue
        if (passed / keys[case.name]).exists():
            yield case, "right", ""
        else:
            groups[str(case.model.opset_import)].append(case)
    with Helper("builder") as worker:
        for group in groups.values():
            for start in range(0, len(group), batch):
                for case, outcome, reason in run_together(group[start : start + batch], worker):
                    if outcome == "right":
                        (passed / keys[case.name]).touch()
                    yield case, outcome, reason


def main() -> None:
    variants = {"constants": with_constants, "dynamic": with_dynamic_size}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--sample", type=int, help="run only so many cases, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--variant", choices=variants, help="change each case in this way")
    parser.add_argument("--batch", type=int, default=40, help="cases to a build")
    parser.add_argument("--cache", type=Path, default=Path("generated/onnx_nodes"))
    options, counts = parser.parse_args(), defaultdict(Counter)
    cases = [case for case in ordinary_cases() if re.search(options.pattern, case.name)]
    if options.sample is not None and options.sample < len(cases):
        cases = random.Random(options.seed).sample(cases, options.sample)
    if options.variant:
        cases = list(map(variants[options.variant], cases))
    for case, outcome, reason in run(cases, options.batch, options.cache):
        counts["Function bodies" if "_expanded" in case.name else "Ops"][outcome] += 1
        if reason:
            print(f"{case.name}: {outcome}: {reason}", file=sys.stderr, flush=True)
    counts["All"] = sum(counts.values(), Counter())
    print("| Cases | Count | Right | Refused | Wrong | Crashed |\n|---|---|---|---|---|---|")
    for name, own in counts.items():
        cells = [f"{own[each]} ({own[each] / max(own.total(), 1):.1%})" for each in OUTCOMES]
        print(f"| {name} | {own.total()} | {' | '.join(cells)} |")
    sys.exit(bool(counts["All"]["wrong"] or counts["All"]["crashed"]))


if __name__ == "__main__":
    # The worker finds a function by its module's name, which cannot be __main__.
    import_module(Path(__file__).stem).main()
