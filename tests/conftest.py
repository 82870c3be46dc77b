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
