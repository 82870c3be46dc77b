"""Kernels that are wrong on purpose."""

from dataclasses import replace

import pytest
from support import CPU

from profiler import Dispatch, Operation
from profiler.measure.kernel import Kernel
from profiler.measure.runner import KernelError
from profiler.measure.verify import OperationWorkload
from profiler.operations.product_cases import exact_operands
from profiler.recipes.config import DEFAULT_CONFIG
from profiler.recipes.programs import program_for


def right_program(operation):
    return program_for(Dispatch(operation, DEFAULT_CONFIG), CPU, "main")


def kernel_of(compiler, program):
    (build,) = compiler.build([program])
    assert not build.failure, build.reason
    return Kernel(compiler.cache.path(build), "main")


def verdict(compiler, runner, operation, program):
    """The right kernel runs first, and leaves its answers in the allocator's buffers."""
    runner.use(OperationWorkload(operation))
    right = kernel_of(compiler, right_program(operation))
    assert runner.verify(right) == ""
    runner.sample(right, 3, warm_up=False)
    return runner.verify(kernel_of(compiler, program))


def with_element(operation, index, argument, literal):
    """The right program, with one element of an input or of the result replaced."""
    program, element = right_program(operation), operation.result_type
    shape = operation.lhs_shape if argument == "%lhs" else operation.result_shape
    tensor = f"tensor<{shape[0]}x{shape[1]}x{element}>"
    patch = f"""
      %bad = arith.constant {literal} : {element}
      %row = arith.constant {index[0]} : index
      %column = arith.constant {index[1]} : index
      %patched = linalg.generic {{
          indexing_maps = [affine_map<(i, j) -> (i, j)>],
          iterator_types = ["parallel", "parallel"]}}
          outs({argument} : {tensor}) {{
      ^bb0(%good: {element}):
        %i = linalg.index 0 : index
        %j = linalg.index 1 : index
        %in_row = arith.cmpi eq, %i, %row : index
        %in_column = arith.cmpi eq, %j, %column : index
        %here = arith.andi %in_row, %in_column : i1
        %value = arith.select %here, %bad, %good : {element}
        linalg.yield %value : {element}
      }} -> {tensor}
    """
    if argument == "%lhs":
        mlir = program.mlir.replace("  %product =", patch + "%product =").replace(
            "ins(%lhs", "ins(%patched"
        )
    else:
        mlir = program.mlir.replace("return %product", patch + "return %patched")
    return replace(program, mlir=mlir)


@pytest.mark.parametrize(
    ("types", "literal"), [("f32", "0.5"), ("f32", "0x7FC00000"), ("bf16", "0.5"), ("i32", "99999")]
)
def test_one_wrong_element_or_nan_is_caught(types, literal, compiler, runner):
    operation = Operation.parse(f"matmul_33x47x300_{types}")
    program = with_element(operation, (32, 46), "%product", literal)
    problem = verdict(compiler, runner, operation, program)
    assert "1 of 1,551 elements" in problem
    assert "[32, 46]" in problem


@pytest.mark.parametrize(
    "name", ["matmul_8x8x4099_f32", "matmul_1x1x12289_bf16", "matmul_3x5x5000_f16"]
)
def test_a_dropped_last_term_of_k_is_caught(name, compiler, runner):
    operation = Operation.parse(name)
    program = with_element(operation, (0, operation.k - 1), "%lhs", "0.0")
    assert "small integers" in verdict(compiler, runner, operation, program)


def test_f64_demoted_to_f32_inside_is_caught(compiler, runner):
    operation = Operation.parse("matmul_16x16x512_f64")
    assert "random floats" in verdict(compiler, runner, operation, rounded(operation, "f32"))


@pytest.mark.parametrize("k", [8, 12288])
def test_f32_inputs_rounded_to_f16_are_caught(k, compiler, runner):
    operation = Operation.parse(f"matmul_16x16x{k}_f32")
    assert "random floats" in verdict(compiler, runner, operation, rounded(operation, "f16"))


def rounded(operation, narrow):
    program, wide = right_program(operation), operation.input_type
    wide_type, narrow_type = (f"tensor<{operation.m}x{operation.k}x{t}>" for t in (wide, narrow))
    patch = (
        f"%narrow = arith.truncf %lhs : {wide_type} to {narrow_type}\n"
        f"%kept = util.optimization_barrier %narrow : {narrow_type}\n"
        f"%wide = arith.extf %kept : {narrow_type} to {wide_type}\n"
    )
    mlir = program.mlir.replace("  %product =", patch + "%product =").replace(
        "ins(%lhs", "ins(%wide"
    )
    return replace(program, mlir=mlir)


def with_body(operation, body):
    """A kernel whose one dispatch runs `body` on the binding %out."""
    tensor = "tensor<16x16xf32>"
    mlir = f"""
    stream.executable private @k {{
      stream.executable.export public @k workgroups() -> (index, index, index) {{
        %one = arith.constant 1 : index
        stream.return %one, %one, %one : index, index, index
      }}
      builtin.module {{
        func.func @k(%in: !stream.binding, %binding: !stream.binding) {{
          %c0 = arith.constant 0 : index
          %c1 = arith.constant 1 : index
          %far = arith.constant 1000000000000000 : index
          %out = stream.binding.subspan %binding[%c0] : !stream.binding -> memref<256xf32>
          %x = memref.load %out[%c1] : memref<256xf32>
          {body}
          return
        }}
      }}
    }}
    func.func @main(%lhs: {tensor}, %rhs: {tensor}) -> {tensor} {{
      %r = flow.dispatch @k::@k(%lhs) : ({tensor}) -> {tensor}
      return %r : {tensor}
    }}"""
    return replace(right_program(operation), mlir=mlir)


SMALL = Operation.parse("matmul_16x16x16_f32")


def test_an_unwritten_output_is_caught(compiler, runner):
    program = with_body(SMALL, "memref.store %x, %out[%c0] : memref<256xf32>")
    assert "256 of 256" in verdict(compiler, runner, SMALL, program)


def test_a_crash_costs_only_the_worker(compiler, runner):
    program = with_body(SMALL, "memref.store %x, %out[%far] : memref<256xf32>")
    with pytest.raises(KernelError, match="crashed"):
        verdict(compiler, runner, SMALL, program)
    assert runner.verify(kernel_of(compiler, right_program(SMALL))) == ""


def test_a_hang_costs_only_the_worker(compiler, runner):
    forever = """
      %sum = scf.for %i = %c0 to %far step %c1 iter_args(%a = %x) -> f32 {
        %b = math.sqrt %a : f32
        scf.yield %b : f32
      }
      memref.store %sum, %out[%c0] : memref<256xf32>"""
    runner.use(OperationWorkload(SMALL))
    with pytest.raises(KernelError, match="timed out"):
        runner.sample(kernel_of(compiler, with_body(SMALL, forever)), 1, warm_up=False, timeout=0.5)
    assert runner.verify(kernel_of(compiler, right_program(SMALL))) == ""


def test_every_number_of_causal_queries_in_a_range_is_checked():
    cases = Operation.parse("attention_1x1x1..12x1..40x8_f32_causal").cases_in_range()
    assert {case.inputs[0].shape[1] for case in cases} == set(range(1, 13))


def test_the_exact_case_of_one_long_row_has_all_of_k():
    lhs, rhs = exact_operands((1, 4096), (4096, 512), 4096, "bf16")
    assert (lhs[0] * rhs.any(axis=1)).all()
    assert (abs(lhs.astype(int)) @ abs(rhs.astype(int))).max() <= 256
