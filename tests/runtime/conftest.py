import shutil

import pytest
from model_support import built
from runtime_support import COUNTER, MODULE, ROWS, WEIGHTS

from profiler.models.weights import write_archive


@pytest.fixture(scope="session")
def build_product(tmp_path_factory):
    def build(weights=WEIGHTS, **options):
        folder = tmp_path_factory.mktemp("product")
        (folder / "model.mlir").write_text(MODULE)
        write_archive(folder / "model.irpa", {"weights": weights})
        options |= {
            "dims": {"arg0.0": (1, ROWS), "aliases.arg0.0": (0, 16)},
            "parameters": {"model": folder / "model.irpa"},
        }
        return built(folder / "model.mlir", folder, **options).output_dir

    return build


@pytest.fixture(scope="session")
def product(build_product):
    """It is built for more threads than most machines have cores."""
    return build_product(threads=64)


@pytest.fixture(scope="session")
def counter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counter")
    (folder / "model.mlir").write_text(COUNTER)
    return built(folder / "model.mlir", folder).output_dir


@pytest.fixture
def copied(product, tmp_path):
    return shutil.copytree(product, tmp_path / "out")
