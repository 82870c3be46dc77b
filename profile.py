"""`dispatch-profiler profile`, from a checkout."""

import sysconfig
from pathlib import Path

if __name__ == "__main__":
    from profiler.cli.launch import launch

    launch("profile")
else:
    # This file hides the standard library's `profile`, which cProfile imports. Become that one.
    __file__ = str(Path(sysconfig.get_path("stdlib"), "profile.py"))
    exec(compile(Path(__file__).read_bytes(), __file__, "exec"))
