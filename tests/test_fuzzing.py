"""Seeded mutations of good input: our parsers accept each one, or refuse it in words."""

import json
import random
import re
from contextlib import suppress
from pathlib import Path

import pytest
from support import CPU

from profiler import Dispatch, Manifest, Operation, ProfilerError
from profiler.backends.registry import parse_device
from profiler.core.json_text import read_json
from profiler.generators.filters import Filter
from profiler.generators.suites import load_suite
from profiler.generators.sweep import parse_sizes
from profiler.models.planning.config_files import parse_configs
from profiler.models.signature import parse_dims
from profiler.operations.product import parse_type_pair
from profiler.recipes.programs import program_for
from profiler.results.tags import parse_tags
from profiler.workflows.kernelbench.expressions import parse_arguments
from profiler.workflows.kernelbench.kernel_list import CI_LIST, read_list
from profiler.workflows.kernelbench.spec import parse_tensor

STORED = Path(__file__).with_name("formats") / "version_1"
PIECES = [
    *"01x_:,*()[]{}&!\"'\\.=٣²é\0\n \t\ud800",
    *("-1", "**", "e400", "null", "true", "&a [*a]", "9" * 30, "9" * 5000, "(" * 300, "[" * 600),
]


def mutations(good, count):
    pick = random.Random(0)
    for _ in range(count):
        text = good
        for _ in range(pick.randint(1, 3)):
            start = pick.randint(0, len(text))
            piece = pick.choice([*PIECES, "", good[start // 2 : start]])
            text = text[:start] + piece + text[start + pick.choice([0, 1, 4]) :]
        yield text


TEXTS = {
    "batch_matmul_4x64x64x64_f16t_f16n_f32t_const_bias_relu": Operation.parse,
    "conv2d_nchw_1x8x9x9_4x3x3_s2x1_p1_d1_f32": Operation.parse,
    "64,128:1025:128": lambda text: parse_sizes(text, "m"),
    "f16:f32": parse_type_pair,
    "(2 * 64 + 3 ** 2, [1.5e3 / 2, 'a'], True)": parse_arguments,
    "64x128xf32xrnd": parse_tensor,
    "batch=1,length=128": lambda text: parse_dims([text]),
    "a:b,c:d": parse_tags,
    "cuda:1": parse_device,
}


@pytest.mark.parametrize("good", TEXTS)
def test_text(good):
    TEXTS[good](good)
    refused = 0
    for text in mutations(good, 1500):
        try:
            TEXTS[good](text)
        except ProfilerError:
            refused += 1
    assert refused


def test_any_text_is_a_filter_that_selects_as_its_pattern_says():
    operation, selected = Operation("matmul", 8, 64, 8), 0
    for text in mutations("mat*x64*f32", 1500):
        patterns = Filter.parse(None, text).patterns
        expressions = (".*".join(map(re.escape, each.split("*"))) for each in patterns)
        expected = not patterns or any(re.search(each, operation.name) for each in expressions)
        assert Filter.parse(None, text).accepts_named(operation, operation.name) == expected, text
        selected += expected
    assert 0 < selected < 1500


def use_configs(path):
    for entry in parse_configs("file", read_json(path), {}).entries:
        for option in entry.options:
            program_for(Dispatch(entry.operation, option.config), CPU)


def small_tuned_json():
    document = json.loads((STORED / "tuned.json").read_text())
    entry = {**document["entries"][0], "mlir": "", "compile_flags": [], "alternatives": []}
    return json.dumps(
        {"format_version": 1, "target": {"backend": "cpu", "threads": 1}, "entries": [entry]}
    )


FILES = {
    "suite": ((STORED / "suite.yaml").read_text, lambda path: load_suite(str(path))),
    "kernel list": (CI_LIST.read_text, read_list),
    "tuned": (small_tuned_json, use_configs),
}


@pytest.mark.parametrize("kind", FILES)
def test_files(tmp_path, kind):
    (good, read), path, accepted = FILES[kind], tmp_path / "file.yaml", 0
    for text in mutations(good(), 400):
        path.write_bytes(text.encode(errors="surrogatepass"))
        with suppress(ProfilerError):
            read(path)
            accepted += 1
    assert 0 < accepted < 400


def test_the_manifest(tmp_path):
    good, pick = (STORED / "generated/linalg/serialized_file.pkl").read_bytes(), random.Random(0)
    path, accepted = tmp_path / "manifest.pkl", 0
    for _ in range(1500):
        content = bytearray(good)
        for _ in range(pick.randint(1, 3)):
            content[pick.randrange(len(content))] = pick.randrange(256)
        path.write_bytes(content)
        with suppress(ProfilerError):
            manifest = Manifest.load(path)
            for dispatch in list(manifest)[:5]:
                program_for(dispatch, manifest.target)
            accepted += 1
    assert 0 < accepted < 1500
