"""The interpreter judges every replacement, so its own values are compared with NumPy's."""

import numpy as np
import pytest
from iree.compiler import ir
from model_support import reals

from profiler.core.sizes import ranged, variables_of
from profiler.models.graph.graph import Graph
from profiler.models.graph.interpreter import Interpreter
from profiler.models.graph.ir import body_arguments, functions_of
from profiler.models.graph.scalars import apply_scalar_op
from profiler.models.weights import Weights


def interpreted(arguments, result, body, *arrays, shapes=None, sizes=None):
    text = f"func.func @main({arguments}) -> {result} {{ {body}\n return %y : {result} }}"
    module = ir.Module.parse(text, ir.Context())
    graph = Graph(module, Weights([]), shapes and {"main": shapes})
    given = dict(zip(body_arguments(functions_of(module)["main"]), arrays, strict=True))
    return Interpreter(graph, given, sizes).array(graph.ops[-1].operands[0])


def test_a_strided_and_dilated_window_adds_to_what_it_starts_from():
    x, taps, start = reals(1, 11, 2), reals(3, 2, 4), reals(1, 4, 4)
    body = """%y = linalg.conv_1d_nwc_wcf
        {strides = dense<2> : tensor<1xi64>, dilations = dense<2> : tensor<1xi64>}
        ins(%x, %w : tensor<1x11x2xf32>, tensor<3x2x4xf32>) outs(%s : tensor<1x4x4xf32>)
        -> tensor<1x4x4xf32>"""
    arguments = "%x: tensor<1x11x2xf32>, %w: tensor<3x2x4xf32>, %s: tensor<1x4x4xf32>"
    expected = start + sum(x[:, 2 * tap : 2 * tap + 7 : 2] @ taps[tap] for tap in range(3))
    found = interpreted(arguments, "tensor<1x4x4xf32>", body, x, taps, start)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_integer_products_wrap():
    a, start = np.full((1, 3), 100, np.int8), np.zeros((1, 1), np.int8)
    body = """%y = linalg.matmul ins(%a, %b : tensor<1x3xi8>, tensor<3x1xi8>)
        outs(%s : tensor<1x1xi8>) -> tensor<1x1xi8>"""
    arguments = "%a: tensor<1x3xi8>, %b: tensor<3x1xi8>, %s: tensor<1x1xi8>"
    assert interpreted(arguments, "tensor<1x1xi8>", body, a, a.T, start) == 30000 % 256


def test_slices_pads_and_concatenations_at_a_dynamic_size():
    n, x = ranged("n", 1, 8), reals(3, 5)
    body = """%c0 = arith.constant 0 : index
        %fill = arith.constant 7.0 : f32
        %n = tensor.dim %x, %c0 : tensor<?x5xf32>
        %odd = tensor.extract_slice %x[0, 1] [%n, 2] [1, 2] : tensor<?x5xf32> to tensor<?x2xf32>
        %all = tensor.concat dim(1) %odd, %x : (tensor<?x2xf32>, tensor<?x5xf32>) -> tensor<?x7xf32>
        %y = tensor.pad %all low[1, 0] high[0, 2] {
          ^bb0(%i: index, %j: index): tensor.yield %fill : f32
        } : tensor<?x7xf32> to tensor<?x9xf32>"""
    known = {"shapes": [(n, 5)], "sizes": {variables_of([n])[0]: 3}}
    found = interpreted("%x: tensor<?x5xf32>", "tensor<?x9xf32>", body, x, **known)
    expected = np.pad(np.hstack([x[:, 1::2], x]), [(1, 0), (0, 2)], constant_values=7)
    np.testing.assert_array_equal(found, expected)


def test_an_op_that_it_does_not_know_is_not_guessed_at():
    body = "%y = tensor.bitcast %x : tensor<2xf32> to tensor<2xi32>"
    with pytest.raises(NotImplementedError):
        interpreted("%x: tensor<2xf32>", "tensor<2xi32>", body, reals(2))


@pytest.mark.parametrize(
    ("op", "arguments", "element", "predicate", "expected"),
    [
        ("math.round", [np.float32([-2.5, 0.5, 1.5])], "f32", "", [-3, 1, 2]),
        ("math.roundeven", [np.float32([-2.5, 0.5, 1.5])], "f32", "", [-2, 0, 2]),
        ("arith.extui", [np.int8([-1])], "i32", "", [255]),
        ("arith.extsi", [np.array([True])], "i32", "", [-1]),
        ("arith.trunci", [np.int32([2, 3])], "i1", "", [False, True]),
        ("arith.cmpi", [np.int8([-1]), np.int8([1])], "i1", "ult", [False]),
        ("arith.cmpf", [np.float32([np.nan]), np.float32([1])], "i1", "ult", [True]),
        ("arith.cmpf", [np.float32([np.nan]), np.float32([1])], "i1", "olt", [False]),
        ("arith.maxnumf", [np.float32([np.nan]), np.float32([1])], "f32", "", [1]),
    ],
)
def test_scalar_ops_at_ties_signs_and_nans(op, arguments, element, predicate, expected):
    assert apply_scalar_op(op, arguments, element, predicate).tolist() == expected
