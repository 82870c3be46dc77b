"""The time and the peak memory of building a decoder of 1.2 billion random weights.

Memory is that of the command and all its children together. Pages of files that are only mapped
do not count, since the system may drop them.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from random_decoder import Llama

_COMMAND = Path(sys.executable).with_name("dispatch-profiler")
_DIMS = ("batch_size=1", "sequence_length=1..128", "past_sequence_length=0..1023")


def own_memory(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                used = each.memory_info()
                total += used.rss - used.shared
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to tune-model.")
    parser.add_argument("--f32", action="store_true", help="weights of 32 bits, not 4")
    parser.add_argument("--layers", type=int, default=Llama.layers)
    parser.add_argument("--models-dir", type=Path, help="keep the model here")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        name = f"llama_{options.layers}_layers_{'f32' if options.f32 else 'int4'}.onnx"
        path = Path(options.models_dir or scratch, name).absolute()
        if not path.exists():
            Llama(options.layers, is_int4=not options.f32).save(path)
        size = path.with_name(f"{name}.data").stat().st_size
        words = [_COMMAND, "tune-model", path, "--device=cpu", "--last-logits", *flags]
        start, peak = time.perf_counter(), 0
        build = subprocess.Popen([*words, *(f"--dim={each}" for each in _DIMS)], cwd=scratch)
        while build.poll() is None:
            peak = max(peak, own_memory(psutil.Process(build.pid)))
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        if build.returncode:
            raise SystemExit(build.returncode)
        files = Path(scratch, "tuned_model").iterdir()
        loaded = sum(each.stat().st_size for each in files if each.suffix in (".vmfb", ".irpa"))
    print(
        f"\n{size / 2**20:,.0f} MiB of weights were built in {seconds:.0f} s, in at most "
        f"{peak / 2**20:,.0f} MiB ({peak / size:.1f} times), to {loaded / 2**20:,.0f} MiB."
    )


if __name__ == "__main__":
    main()
