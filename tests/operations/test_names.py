import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler import Config, Operation, ProfilerError
from profiler.generators.filters import matches
from profiler.operations.matmul import LAYOUTS
from profiler.operations.product import TYPE_PAIRS

sizes = st.integers(1, 1000)


@given(
    st.sampled_from(["matmul", "batch_matmul", "matmul_splitk"]),
    sizes,
    sizes,
    sizes,
    sizes,
    st.sampled_from(list(TYPE_PAIRS.values())),
    st.sampled_from(LAYOUTS),
)
def test_a_name_gives_its_operation_back(kind, m, n, k, batch, types, layout):
    operation = Operation(kind, m, n, k, batch if kind == "batch_matmul" else 1, *types, layout)
    assert Operation.parse(operation.name) == operation


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ("matmul_512x256x128_f32", "matmul_512x256x128_f32t_f32t_f32t"),
        ("MATMUL_2x3x4_f16:f32", "matmul_2x3x4_f16t_f16t_f32t"),
        ("batch_matmul_5x2x3x4_i8", "batch_matmul_5x2x3x4_i8t_i8t_i32t"),
        ("matmul_splitk_2x3x4_bf16_f32", "matmul_splitk_2x3x4_bf16t_bf16t_f32t"),
    ],
)
def test_short_names(short, full):
    assert Operation.parse(short).name == full


@pytest.mark.parametrize(
    "name",
    ["", "matmul_0x1x1_f32", "matmul_1x2x3x4_f32", "batch_matmul_1x2x3_f32", "gemm_1x2x3_f32",
     "matmul_1x2x3_f8", "matmul_1x2x3_f16t_f32t_f32t", "matmul_99999x99999x1_f32"],
)  # fmt: skip
def test_bad_names_are_refused(name):
    with pytest.raises(ProfilerError):
        Operation.parse(name)


def test_text_cannot_reach_mlir_through_a_config():
    with pytest.raises(ProfilerError, match="cannot be part of a config"):
        Config.of("packed", pack='rhs"}')


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("matmul", True), ("*f32*default", True), ("64x*batch", False), ("4x?4", False), ("*", True)],
)
def test_a_patterns_pieces_occur_in_order_anywhere(pattern, expected):
    assert (
        matches(pattern, "batch_matmul_4x64x64x64_f32t_f32t_f32t_tile_config_default") is expected
    )


def test_a_depthwise_name_cannot_have_other_groups():
    with pytest.raises(ProfilerError, match="a group for each channel"):
        Operation.parse("depthwise_conv2d_nhwc_1x8x8x6_3x3_g3_f32")
