from typer import Exit

from . import options as o

# Past this spread, a search's few samples of a trial often misrank close configs.
_NOISY = 0.05


def doctor(bin_dir: o.BinDir = None) -> None:
    """Show versions, hardware, extras and timing noise, and check that the CPU path works.

    Example: dispatch-profiler doctor
    """
    from ..core.errors import ProfilerError
    from ..workflows.doctor import inventory, trial_run
    from .console import note, print_lines, record

    def print_section(title: str, facts: dict[str, str]) -> None:
        record(**{title: facts})
        print_lines([title, *(f"  {name:20}  {value}" for name, value in facts.items())])

    for title, facts in inventory().items():
        print_section(title, facts)
    record(ok=False)
    try:
        trial = trial_run(bin_dir)
    except ProfilerError as error:
        record(error=str(error))
        note(f"error: {error}")
        raise Exit(2) from None
    if not trial.seconds or trial.spread is None:
        print_section("check", {"the CPU path": f"{trial.status}: {trial.reason}"})
        raise Exit(1)
    operation, swing = trial.dispatch.operation, max(trial.samples) / min(trial.samples)
    speed = f"{operation.name} at {operation.gflops(trial.seconds):.1f} GFLOP/s"
    noise = f"spread {trial.spread:.1%}, slowest sample {swing:.2f}× the fastest"
    if trial.spread > _NOISY:
        noise += "; noisy, so close other programs or give longer budgets"
    print_section("check", {"the CPU path": f"works: {speed}", "timing noise": noise})
    record(ok=True, spread=trial.spread)
