"""Equal terms round the same way every time, so one running sum of them drifts."""

import numpy as np
from support import CPU

from profiler import Dispatch, Operation
from profiler.generators.configs import candidates
from profiler.measure.kernel import Kernel
from profiler.recipes.programs import program_for

NAMES = [
    "avg_pool2d_nhwc_1x100x200x3_100x200_f32",
    "avg_pool2d_nhwc_1x1x70001x3_1x70001_f32",
    "avg_pool2d_nhwc_1x70001x1x3_70001x1_f32",
    "rms_norm_1x1000003_f32",
    "softmax_1x300007_f32",
]


def test_the_error_does_not_grow_with_the_length(compiler, runner):
    operations = list(map(Operation.parse, NAMES))
    dispatches = [Dispatch(each, candidates(each, CPU)[0].config) for each in operations]
    programs = [program_for(each, CPU) for each in dispatches]
    builds = compiler.build(programs)
    for operation, program, build in zip(operations, programs, builds, strict=True):
        arrays = [np.full(each.shape, 0.7, np.float32) for each in operation.arguments]
        arrays[0].flat[1] = 1
        (output,) = runner.call(Kernel(compiler.cache.path(build), program.function), arrays)
        (expected,) = operation.reference([each.astype(np.float64) for each in arrays])
        np.testing.assert_allclose(output, expected, rtol=2e-6, err_msg=operation.name)
