"""Build seeded random graphs with no check of our own, and compare them with ONNX Runtime."""

import argparse
import faulthandler
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

from .verdict import RIGHT, verdict_of

_SEEDS_A_PROCESS = 25
_SECONDS_TO_HANG = 300


def verdicts_in_a_process(arguments: list[str], seeds: range) -> list[str]:
    """A crash or a hang costs only the seed that caused it."""
    command = [sys.executable, "-m", str(__package__), *arguments, "--in-this-process"]
    command += [f"--first={seeds.start}", f"--count={len(seeds)}"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    lines = done.stdout.splitlines()
    if rest := seeds[len(lines) :]:
        lines.append(f"{rest.start} crashed: status {done.returncode}: {done.stderr[-200:]!r}")
    for line in lines:
        if line.split()[1] != RIGHT:
            print(line, flush=True)
    return lines + (verdicts_in_a_process(arguments, rest[1:]) if rest[1:] else [])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--guard-pages", action="store_true", help="needs a C compiler")
    parser.add_argument("--images", action="store_true", help="draw nets on images and volumes")
    parser.add_argument("--keep", type=Path, help="leave each graph and its build in this folder")
    parser.add_argument("--in-this-process", action="store_true", help="as for a debugger")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    if options.in_this_process:
        for seed in seeds:
            faulthandler.dump_traceback_later(_SECONDS_TO_HANG, exit=True)
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(options.keep or scratch, str(seed))
                print(
                    seed, verdict_of(seed, folder, options.guard_pages, options.images), flush=True
                )
        return 0
    arguments = [f"--keep={options.keep.absolute()}"] if options.keep else []
    arguments += ["--guard-pages"] if options.guard_pages else []
    arguments += ["--images"] if options.images else []
    shares = [seeds[at : at + _SEEDS_A_PROCESS] for at in range(0, len(seeds), _SEEDS_A_PROCESS)]
    with ThreadPoolExecutor(options.jobs) as pool:
        lines = chain.from_iterable(pool.map(partial(verdicts_in_a_process, arguments), shares))
        counts = Counter(line.split()[1].rstrip(":") for line in lines)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(set(counts) != {RIGHT})


if __name__ == "__main__":
    sys.exit(main())
