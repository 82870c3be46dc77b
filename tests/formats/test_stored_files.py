"""Files as each format version wrote them. They are never regenerated: users have such files."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest
import yaml
from support import ROOT, cli

from profiler import Manifest
from profiler.core.errors import ProfilerError
from profiler.generators.suites import entry_keys, load_suite
from profiler.results.database import MIGRATIONS
from profiler.results.store import Store
from profiler.results.tuned_json import TunedDocument, parse_tuned

VERSION_1 = Path(__file__).with_name("version_1")
OPERATIONS = ["matmul_16x16x16_f32t_f32t_f32t", "conv2d_nhwc_1x6x6x4_8x3x3_s1_p1_d1_f32_f32"]


def schema(name):
    return json.loads((ROOT / "schemas" / f"{name}.schema.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy")


def test_the_suite_and_the_manifest_load(folder):
    assert [each.operation.name for each in load_suite(str(folder / "suite.yaml"))] == OPERATIONS
    manifest = Manifest.load(folder)
    assert [operation.name for operation in manifest.by_operation()] == OPERATIONS
    assert (len(manifest), manifest.target.arch) == (8, "avx2")


def test_the_tuned_json_loads():
    target, entries = parse_tuned(json.loads((VERSION_1 / "tuned.json").read_text()))
    assert (target.arch, [entry.operation.name for entry in entries]) == ("avx2", OPERATIONS)
    assert [len(entry.options) for entry in entries] == [4, 4]


def test_the_store_opens_whole(folder):
    exported = json.loads(cli(folder, "export").stdout)
    for ours, stored in zip(
        exported["entries"], json.loads((folder / "tuned.json").read_text())["entries"], strict=True
    ):
        assert (
            ours.items()
            >= {key: stored[key] for key in ("operation", "config", "mlir", "runtime_ms")}.items()
        )
    jsonschema.validate(exported, schema("tuned"))
    assert "8 same" in cli(folder, "compare", "first", "first").stdout
    report = json.loads(cli(folder, "report", "--json").stdout)
    assert [workload["name"] for workload in report["workloads"]] == ["benchmark_add:benchmark_add"]
    assert "new measurements" in cli(folder.parent, "merge", folder).stdout


def test_the_published_schemas_are_those_that_are_read():
    assert schema("tuned") == {
        "$schema": schema("suite")["$schema"],
        **TunedDocument.model_json_schema(),
    }
    assert set(schema("suite")["$defs"]["entry"]["properties"]) == set(entry_keys())
    for path in (VERSION_1 / "suite.yaml", *(ROOT / "manifest").glob("*.yaml")):
        jsonschema.validate(yaml.safe_load(path.read_text()), schema("suite"))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"operations": [{"shap": "1x1x1"}]}, schema("suite"))


def test_a_migration_is_all_or_nothing_and_spares_a_store_that_is_only_read(folder, monkeypatch):
    path = folder / "generated/results.sqlite"
    before, version = path.read_bytes(), len(MIGRATIONS) + 2

    def add_column(database):
        database.execute("ALTER TABLE runs ADD COLUMN host TEXT")

    monkeypatch.setattr(
        "profiler.results.database.MIGRATIONS", [*MIGRATIONS, add_column, add_column]
    )
    with pytest.raises(ProfilerError, match="duplicate column"):
        Store(path)
    monkeypatch.setattr("profiler.results.database.MIGRATIONS", [*MIGRATIONS, add_column])
    with Store(path, read_only=True) as store:
        assert store.version == version
    assert path.read_bytes() == before
    for _ in range(2):
        with Store(path) as store:
            assert store.version == version
            assert [op.name for op in store.operations(store.settings()[0].key)] == OPERATIONS
