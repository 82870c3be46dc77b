from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler import ProfilerError
from profiler.generators.problems import Shapes, problems_for
from profiler.generators.suites import built_in_suites
from profiler.generators.sweep import parse_sizes

SUITE = """\
operations:
  - kind: matmul
    shape: 512x512x512
    dtype: [f32, "f16:f32"]
  - {m: "1:9:4", n: 8, k: 8, batch: 3, layout: tn}
  - matmul_splitk_4x4x64_f32
"""
NAMES = [
    "matmul_512x512x512_f32t_f32t_f32t",
    "matmul_512x512x512_f16t_f16t_f32t",
    "batch_matmul_3x1x8x8_f32t_f32n_f32t",
    "batch_matmul_3x5x8x8_f32t_f32n_f32t",
    "matmul_splitk_4x4x64_f32t_f32t_f32t",
]


def names(kinds=(), **flags):
    return [problem.operation.name for problem in problems_for(Shapes(**flags), kinds, "default")]


def suite_names(folder, content):
    path = folder / "suite.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return names(suite=str(path))


def test_ranges_exclude_their_end():
    assert parse_sizes("7, 128:512:128,7", "m") == [7, 128, 256, 384]


@given(st.text("0123456789:,- x", max_size=30))
def test_any_text_gives_positive_sizes_or_a_message(text):
    with suppress(ProfilerError):
        assert min(parse_sizes(text, "m")) > 0


def test_given_shapes_replace_the_suite_and_missing_ones_are_256():
    assert names(m="8") == ["matmul_8x256x256_f32t_f32t_f32t"]
    assert names(batch="2", layout="nn") == ["batch_matmul_2x256x256x256_f32n_f32n_f32t"]
    assert names(["matmul_splitk"], k="99") == ["matmul_splitk_256x256x99_f32t_f32t_f32t"]


@pytest.mark.parametrize("suite", built_in_suites())
def test_built_in_suites_load(suite):
    assert len(names(suite=suite)) >= 3


@pytest.mark.parametrize(
    "content",
    [
        SUITE,
        b"\xef\xbb\xbf" + SUITE.replace("\n", "\r\n").encode(),
        SUITE.encode("utf-16"),
        SUITE.upper(),
        SUITE.replace("512x512x512", "512 x 512 × 512"),
        SUITE.replace("512x512x512", "[512, 512, 512]"),
        SUITE.replace('"1:9:4"', "1:9:4"),
    ],
)
def test_a_suite_reads_the_same_however_it_was_saved(content, tmp_path):
    assert suite_names(tmp_path, content) == NAMES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SUITE.replace("layout", "layuot"), r"suite.yaml, entry 2: unknown key 'layuot'.*'layout'"),
        (SUITE.replace("512x512x512", "512x0x512"), "entry 1: shape: '0' is not a size"),
        (SUITE.replace("n: 8", "m: 8"), "line 5.*repeated"),
        (SUITE + "format_version: 2", "format version 2"),
        ("operations: [", "not valid YAML"),
        ("", "lists no operations"),
        ("- {m: 1:9999, n: 1:9999, k: 1:9999}", "the limit is 10,000"),
    ],
)
def test_a_bad_suite_is_told_by_file_and_entry(content, message, tmp_path):
    with pytest.raises(ProfilerError, match=message):
        suite_names(tmp_path, content)
