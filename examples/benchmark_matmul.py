"""A matmul defined in linalg's opdsl, with a pass pipeline."""

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, func
from iree.compiler.dialects.linalg.opdsl import lang as dsl
from iree.compiler.passmanager import PassManager

import profiler

M, K, N = 1000, 1500, 2000


@dsl.linalg_structured_op
def product(
    lhs=dsl.TensorDef(dsl.T, dsl.S.M, dsl.S.K),  # noqa: B008
    rhs=dsl.TensorDef(dsl.T, dsl.S.K, dsl.S.N),  # noqa: B008
    total=dsl.TensorDef(dsl.T, dsl.S.M, dsl.S.N, output=True),  # noqa: B008
):
    dsl.domain(dsl.D.m, dsl.D.n, dsl.D.k)
    total[dsl.D.m, dsl.D.n] += lhs[dsl.D.m, dsl.D.k] * rhs[dsl.D.k, dsl.D.n]


def setup_passes(module: ir.Module) -> None:
    pipeline = "builtin.module(func.func(linalg-specialize-generic-ops), canonicalize, cse)"
    PassManager.parse(pipeline).run(module.operation)


def benchmark_opdsl_matmul() -> profiler.BenchmarkRunConfig:
    module, f64 = ir.Module.create(), ir.F64Type.get()
    lhs_type, rhs_type, result_type = (
        ir.RankedTensorType.get(s, f64) for s in ([M, K], [K, N], [M, N])
    )
    with ir.InsertionPoint(module.body):

        @func.FuncOp.from_py_func(lhs_type, rhs_type)
        def main(lhs, rhs):
            zeros = ir.DenseElementsAttr.get_splat(result_type, ir.FloatAttr.get(f64, 0))
            return product(lhs, rhs, outs=[arith.constant(result_type, zeros)])

    random = np.random.default_rng(0)
    lhs, rhs = random.standard_normal((M, K)), random.standard_normal((K, N))
    return profiler.BenchmarkRunConfig(
        module,
        [lhs, rhs],
        expected=lhs @ rhs,
        flops=2 * M * N * K,
        compile_flags=["--iree-opt-data-tiling"],
    )
