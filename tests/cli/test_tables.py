"""The layout of the tables that commands print."""

from profiler import Config, Dispatch, Measurement, Operation
from profiler.cli.profile import _print_ranking
from profiler.core.program import Status
from profiler.recipes.config import DEFAULT_CONFIG
from profiler.workflows.profile import Profiled

OPERATION = Operation("matmul", 64, 64, 64)


def ranking(capsys, *rows):
    measurements = [
        Measurement(Dispatch(OPERATION, config), Status.VERIFIED, "", samples, 1, speedup)
        for config, samples, speedup in rows
    ]
    _print_ranking(Profiled(OPERATION, measurements, None, None))
    return capsys.readouterr().out


def test_a_ranking_fits_80_columns_and_marks_what_its_runtimes_contradict(capsys):
    def blocked(kc):
        return Config.of("blocked", mr=8, nr=48, kr=8, kc=kc, nc=480, pack="rhs", ahead=512)

    rows = [(blocked(64), (0.5,), 2.05), (blocked(32), (1.03,), 1.04), (blocked(16), (0.5,), 3.0)]
    text = ranking(capsys, *rows, (DEFAULT_CONFIG, (1.0,), 1.0))
    assert max(map(len, text.splitlines())) <= 80
    assert [word for word in text.split() if word.endswith("x*")] == ["1.04x*", "3.00x*"]


def test_a_column_with_nothing_in_it_is_dropped(capsys):
    header = ranking(capsys, (DEFAULT_CONFIG, (), None)).splitlines()[2]
    assert header.split() == ["Config", "Status"]
