import pytest
from hypothesis import HealthCheck, settings
from support import CPU

from profiler.backends.registry import runtime_for
from profiler.measure.runner import Runner
from profiler.toolchain.compiler import CompileOptions, Compiler

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    return Compiler(tmp_path_factory.mktemp("cache"), CPU, CompileOptions(jobs=1))


@pytest.fixture(scope="session")
def runner():
    with Runner(runtime_for(CPU, None)) as runner:
        yield runner


@pytest.fixture
def faulty(monkeypatch):
    """Give the ONNX importer a wrong rule. It runs in this process, so that it sees the rule."""
    from profiler.models import sources
    from profiler.models.importers.onnx.writer import RULES

    monkeypatch.setattr(
        sources.Source,
        "_call",
        lambda own, _, name, *rest: sources._perform("onnx", name, own._given, *rest),
    )
    return lambda op, rule: monkeypatch.setitem(RULES, op, [rule])
