"""Does what docs/extending.md says."""

import json
import os
import re
import shutil

from model_support import assert_close, node, onnx_model, reals
from support import ROOT, cli

import profiler


def test_a_kind_and_a_recipe_are_one_file_each(tmp_path):
    page = (ROOT / "docs" / "extending.md").read_text()
    shutil.copytree(ROOT / "profiler", tmp_path / "profiler")
    files = re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL)
    assert len(files) == 2
    for name, code in files:
        (tmp_path / name).write_text(code)
    _, *command = re.search(r"```sh\n(.*)\n```", page)[1].split()
    cli(tmp_path, *command, environment={**os.environ, "PYTHONPATH": str(tmp_path)})
    (entry,) = json.loads((tmp_path / "tuned.json").read_text())["entries"]
    verified = [each["config"]["recipe"] for each in (entry, *entry["alternatives"])]
    assert entry["operation"] == "square_4096_f32"
    assert set(verified) == {"stock", "unrolled"}


def test_a_model_uses_a_micro_kernel_from_one_file_and_one_line(tmp_path):
    page = (ROOT / "docs" / "extending.md").read_text()
    shutil.copytree(ROOT / "profiler", tmp_path / "profiler")
    ((name, code),) = re.findall(r"```python3\n# (\S+)\n(.*?)```", page, re.DOTALL)
    (tmp_path / name).write_text(code)
    registry = (tmp_path / name).with_name("__init__.py")
    registry.write_text(registry.read_text().replace(",\n)\n", ',\n    "fmuladd",\n)\n', 1))
    x, weights = reals(40, 90), reals(90, 70)
    path = onnx_model(tmp_path / "m.onnx", [node("MatMul", "x w")], {"x": x}, {"w": weights})
    command = ["tune-model", path, "--device=cpu", "--budget=0", "--output-dir=out"]
    cli(tmp_path, *command, environment={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert "llvm.fmuladd" in (tmp_path / "out" / "tuned_model.mlir").read_text()
    assert_close(profiler.load(tmp_path / "out")(x), [x @ weights])
