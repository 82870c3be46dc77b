"""The runtime needs nothing but NumPy and IREE's runtime, under whatever name it is imported."""

import ast
import sys

from support import ROOT


def test_it_imports_only_itself_numpy_and_iree_s_runtime():
    imported = set()
    for path in (ROOT / "profiler/runtime").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                imported.add("." * node.level + (node.module or ""))
    foreign = {name for name in imported if name.split(".")[0] not in sys.stdlib_module_names}
    # IREE's runtime depends on ml_dtypes.
    assert foreign == {"numpy", "numpy.typing", "ml_dtypes", "iree.runtime"}
