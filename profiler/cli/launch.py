"""The entry point of the three scripts in a checkout."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

_VENV = Path(__file__).parents[2] / ".venv"
_NEEDED = ("iree", "ml_dtypes", "pandas", "psutil", "pydantic", "typer", "yaml")


def launch(command: str) -> None:
    """Run a command, in the checkout's own environment if this Python lacks what it needs."""
    missing = ", ".join(name for name in _NEEDED if not find_spec(name))
    if not missing:
        from .main import main

        main(command)
        return
    python = _VENV / "bin" / "python"
    if python.exists() and Path(sys.prefix).resolve() != _VENV.resolve():
        os.execv(python, [str(python), *sys.argv])
    print(f"error: this Python lacks {missing}. Run `make install` first.", file=sys.stderr)
    sys.exit(2)
