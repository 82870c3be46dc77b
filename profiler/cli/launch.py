"""The entry point of the three scripts in a checkout."""

import sys


def launch(command: str) -> None:
    try:
        from .main import main

        main(command)
    except ModuleNotFoundError as error:
        print(
            f"error: this Python lacks {error.name}. Run `make install`, then "
            "`source .venv/bin/activate`.",
            file=sys.stderr,
        )
        sys.exit(2)
