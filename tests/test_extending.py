"""Does what docs/extending.md says."""

import json
import os
import re
import shutil

from support import ROOT, cli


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
