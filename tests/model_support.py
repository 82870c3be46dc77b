"""Small models, and ways to build and run them with IREE's own tools."""

import json
import subprocess

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from support import BIN, CPU

import profiler
from profiler import Config, Operation
from profiler.backends.registry import runtime_for
from profiler.generators.configs import candidates
from profiler.measure.kernel import Kernel
from profiler.measure.runner import Runner
from profiler.models.matching.sites import find_sites
from profiler.models.rewriting.builds import ModelBuilds
from profiler.models.rewriting.packaging import Packaging
from profiler.models.signature import Sizes
from profiler.models.sources import Source

RANDOM = np.random.default_rng(0)


def reals(*shape):
    return RANDOM.uniform(-1, 1, shape).astype(np.float32)


def literal(array):
    shape = "x".join(map(str, array.shape))
    return f'dense<"0x{array.tobytes().hex()}"> : tensor<{shape}xf32>'


def product(name, lhs, rhs, m, n, k, element="f32", result="f32"):
    out = f"tensor<{m}x{n}x{result}>"
    return f"""
      %{name}_zero = arith.constant dense<0.0> : {out}
      %{name} = linalg.matmul ins(%{lhs}, %{rhs} : tensor<{m}x{k}x{element}>,
          tensor<{k}x{n}x{element}>) outs(%{name}_zero : {out}) -> {out}"""


def two_products(element="f32"):
    """x is 64x128. The products are 64x128x128 and 64x256x128."""
    x, a, b = (f"tensor<{shape}x{element}>" for shape in ("64x128", "128x128", "128x256"))
    results = "tensor<64x128xf32>, tensor<64x256xf32>"
    return f"""func.func @main(%x: {x}, %a: {a}, %b: {b}) -> ({results}) {{
      {product("first", "x", "a", 64, 128, 128, element)}
      {product("second", "x", "b", 64, 256, 128, element)}
      return %first, %second : {results}
    }}"""


def best_config(name, recipe, target=CPU):
    found = candidates(Operation.parse(name), target)
    return next(each.config for each in found if each.config.recipe == recipe)


def timed(config, runtime_ms):
    config = Config.of("stock", mode=config) if isinstance(config, str) else config
    return {"config": config.to_dict(), "verified": True, "runtime_ms": runtime_ms}


def tuned(entries, target=CPU):
    """From each operation's name to its config, or to (config, ms) pairs with the winner first."""
    document = {"format_version": 1, "target": target.to_dict(), "entries": []}
    for name, options in entries.items():
        winner, *others = (
            timed(*o) for o in (options if type(options) is list else [(options, 1)])
        )
        document["entries"].append({"operation": name, **winner, "alternatives": others})
    return document


def write_json(path, document):
    path.write_text(json.dumps(document))
    return path


def iree_compile(folder, *arguments):
    done = subprocess.run(
        [BIN / "iree-compile", *arguments], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[:3000]
    return done.stdout


def configured(folder, *arguments):
    """The compiler's own view of a model, as it enters code generation."""
    return iree_compile(folder, *arguments, "--compile-to=executable-configurations")


def run(module, *arrays):
    with Runner(runtime_for(CPU, None)) as runner:
        return runner.call(Kernel(module, "main"), list(arrays))


def build_and_run(folder, *arrays, stem="tuned_model"):
    iree_compile(folder, f"{stem}.mlir", f"@{stem}.flags", "-o", "rebuilt.vmfb")
    return run(folder / "rebuilt.vmfb", *arrays)


def builds_of(path, folder, compiler, dims=None, function=None):
    with Source(path) as source:
        model = source.model(folder, Sizes(dims or {}), function)
    return ModelBuilds(model, folder, compiler.for_models(), Packaging())


def names_in(builds):
    return [site.name for site in find_sites(builds.graph())]


def onnx_model(path, nodes, inputs, weights=(), outputs=("y",), opset=17, **saving):
    """Each input is an array, or a type and a shape that may have names in it."""

    def described(name, given):
        dtype, shape = given if isinstance(given, tuple) else (given.dtype, given.shape)
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
        )

    graph = helper.make_graph(
        nodes,
        "test",
        [described(*each) for each in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in dict(weights).items()],
    )
    domains = {"": opset, **{node.domain: 1 for node in nodes if node.domain}}
    opsets = [helper.make_opsetid(*each) for each in domains.items()]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path, **saving)
    return path


def built(model, folder, *examples, **options):
    """With the cost model's configs, in one run of the compiler."""
    options = {"device": "cpu", "budget": 0, "generated_dir": folder, **options}
    return profiler.tune_model(model, examples, output_dir=folder / "out", **options)


def kinds_in(result):
    assert [op.reason for op in result.ops if not op.applied] == [], result.ops
    return {Operation.parse(op.name).kind for op in result.ops}


def node(op, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and - is one that is left out."""
    names = ([name.strip("-") for name in each.split()] for each in (inputs, outputs))
    return helper.make_node(op, *names, **attributes)


def source_outputs(path, **arrays):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, arrays)


def assert_close(actual, expected, tolerance=2e-5):
    """Lists of arrays, each to within a share of its largest element."""
    for own, wanted in zip(actual if type(actual) is list else [actual], expected, strict=True):
        wanted = np.asarray(wanted)
        assert own.shape == wanted.shape
        np.testing.assert_allclose(own, wanted, atol=tolerance * abs(wanted).max(initial=0))
