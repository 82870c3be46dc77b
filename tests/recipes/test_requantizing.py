"""The quick form of requantising rounds as the division does, on ties too."""

import numpy as np
from support import CPU

from profiler.backends.registry import backend_of
from profiler.core.program import Program
from profiler.emitters.builder import Function, Tensor
from profiler.emitters.epilogue import EpilogueWriter, mapped
from profiler.emitters.requantizing import with_quick_requantizing
from profiler.measure.kernel import Kernel

# The scale, the zero point, and the lowest value. An odd zero point must not move a tie.
QUANTIZATIONS = [(0.5, 0, -128), (0.25, 3, 0), (0.1, -7, -128), (3.0, 128, 0), (0.0173, 255, 0)]


def requantizing(scale, zero, low):
    writer = EpilogueWriter((), "f32")
    value = writer.do("math.roundeven", writer.do("arith.divf", 0, writer.number(scale)))
    for op, number in (("addf", zero), ("maximumf", low), ("minimumf", low + 255)):
        value = writer.do(f"arith.{op}", value, writer.number(number))
    writer.do("arith.fptosi", value, element="i32")
    return writer.epilogue


def around_ties(scale):
    ties = (np.arange(-300, 300, dtype=np.float32) + 0.5) * np.float32(scale)
    extremes = np.float32([0, 1e-40, 3e38, -3e38, np.inf, -np.inf])
    return np.concatenate([ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9), extremes])


def test_ties_and_their_neighbours_round_to_even(compiler, runner):
    arrays = [around_ties(scale) for scale, _, _ in QUANTIZATIONS]
    function = Function("main")
    arguments = [Tensor(function.fresh("x"), each.shape, "f32") for each in arrays]
    epilogues = [with_quick_requantizing(requantizing(*each)) for each in QUANTIZATIONS]
    assert all(each.steps[-1].op == "arith.addi" for each in epilogues)
    results = [mapped(function, *each) for each in zip(arguments, epilogues, strict=True)]
    mlir = function.definition("main", arguments, results)
    (build,) = compiler.build([Program(mlir, "main", tuple(backend_of(CPU).target_flags(CPU)))])
    outputs = runner.call(Kernel(compiler.cache.path(build), "main"), arrays)
    for (scale, zero, low), x, output in zip(QUANTIZATIONS, arrays, outputs, strict=True):
        with np.errstate(over="ignore"):
            expected = np.clip(np.rint(x / np.float32(scale)) + zero, low, low + 255)
        np.testing.assert_array_equal(output, expected)
