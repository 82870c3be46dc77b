"""The compiler driver: parallel, cached, and many programs to a run."""

import copy
import errno
import os
import shlex
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ..backends.registry import backend_of
from ..core.arithmetic import ceil_div
from ..core.child import Child, ChildError
from ..core.errors import ProfilerError, is_shortage
from ..core.files import describe_os_error, locked, temporary_folder, write_atomically
from ..core.limits import usable_cpu_count, usable_memory
from ..core.program import Program, Status
from ..core.target import Target
from .cache import Build, Cache, program_key
from .dumps import Dumps, first_error
from .installation import Installation, find_compiler

_MODEL_TIMEOUT = 1800.0
_LARGEST_BATCH = 16
# Huge pages take about a tenth off a short run.
_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# With less room than this, a failure may be that of a file that could not be written.
_LEAST_FREE_BYTES = 4 << 20
_REPEAT_FLAG = "--iree-hal-benchmark-dispatch-repeat-count="

Batch = list[Program]


def for_timing(program: Program) -> Program:
    """Return the program to time. Repeats can change its results, so it is not the one verified."""
    if program.repeats == 1:
        return program
    return replace(program, flags=(*program.flags, f"{_REPEAT_FLAG}{program.repeats}"))


@dataclass(frozen=True)
class CompileOptions:
    jobs: int | None = None
    """This many compilers run at once. None or -1 means one for each CPU."""
    force: bool = False
    bin_dir: Path | None = None
    timeout: float = 60
    """One program may take this many seconds."""
    ir_log: Callable[[Program], Path] | None = None
    """This gives the file for a program's IR after every pass."""
    on_command: Callable[[str], None] | None = None


class Compiler:
    def __init__(self, cache_folder: Path, target: Target, options: CompileOptions) -> None:
        self.cache, self.target, self.options = Cache(cache_folder), target, options
        self.installation = find_compiler(options.bin_dir)
        if self.installation.path is None and (builder := self.cache.builder()):
            self.installation = Installation(None, *builder)
        if options.jobs is not None and options.jobs < 1 and options.jobs != -1:
            raise ProfilerError(f"--num-cpu must be 1 or more, not {options.jobs}.")
        self.jobs = usable_cpu_count() if options.jobs in (None, -1) else options.jobs or 1
        self._cancelled = threading.Event()
        self._transient_failures: dict[str, Build] = {}
        """These are not cached, but they are not tried again in the same run."""

    def for_models(self) -> Self:
        """Return a copy whose time limit is long enough for a whole model."""
        timeout = max(self.options.timeout, _MODEL_TIMEOUT)
        return self.with_options(replace(self.options, timeout=timeout))

    def with_options(self, options: CompileOptions) -> Self:
        """Return a copy with other options, which another thread may use."""
        twin = copy.copy(self)
        twin.options, twin._cancelled = options, threading.Event()
        return twin

    def check_target(self) -> None:
        backend_of(self.target).check_compilable(self.target)

    def lock(self, *, exclusive: bool) -> AbstractContextManager[None]:
        """Lock the cache folder. Runs share the lock to compile, and hold it alone to time."""
        return locked(self.cache.folder, exclusive=exclusive)

    def key(self, program: Program) -> str:
        return program_key(program, self.target, self.installation.identity)

    def cached(self, program: Program, *, alone: bool = False) -> Build | None:
        if self.options.force or self.options.ir_log:
            return None
        build = self.cache.get(self.key(program))
        if build is None or (alone and not build.alone):
            return None
        is_in_doubt = build.is_transient or 0 < build.time_limit < self.options.timeout
        if is_in_doubt and self.installation.path:
            return None
        return build

    def build(self, programs: Sequence[Program], *, alone: bool = False) -> list[Build]:
        builds = dict(self.stream(programs, alone=alone))
        return [builds[program] for program in programs]

    def stream(
        self, programs: Sequence[Program], *, alone: bool = False
    ) -> Iterator[tuple[Program, Build]]:
        """Yield each distinct program with its build, as soon as that is known."""
        missing = []
        for program in dict.fromkeys(programs):
            known = self._transient_failures.get(self.key(program))
            if build := known or self.cached(program, alone=alone):
                yield program, build
            else:
                missing.append(program)
        if not missing:
            return
        self.installation.require()
        self.cache.set_builder(self.installation.version, self.installation.identity)
        self.cache.trim()
        self._cancelled.clear()
        with self.lock(exclusive=False), ThreadPoolExecutor(self.jobs) as pool:
            running = {pool.submit(self._run, b) for b in self.batches(missing, alone=alone)}
            try:
                while running:
                    finished, running = wait(running, return_when=FIRST_COMPLETED)
                    for future in finished:
                        builds, retries = future.result()
                        running |= {pool.submit(self._run, batch) for batch in retries}
                        yield from builds.items()
            finally:
                self._cancelled.set()
                pool.shutdown(cancel_futures=True)

    def batches(self, programs: Sequence[Program], *, alone: bool = False) -> list[Batch]:
        """Group programs into compiler runs, since starting one costs more than most kernels do."""
        if alone or self.options.ir_log or any(program.file for program in programs):
            return [[program] for program in programs]
        # A module has one set of flags, and holds each function name once.
        groups: dict[tuple[tuple[str, ...], int], Batch] = defaultdict(list)
        uses: dict[tuple[tuple[str, ...], str], int] = defaultdict(int)
        for program in programs:
            groups[program.flags, uses[program.flags, program.function]].append(program)
            uses[program.flags, program.function] += 1
        size = min(_LARGEST_BATCH, ceil_div(len(programs), self.jobs))
        batches = []
        for group in groups.values():
            count = ceil_div(len(group), size)
            batches += [group[start::count] for start in range(count)]
        return sorted(batches, key=len, reverse=True)

    def convert(self, source: Path, flags: Sequence[str], output: Path) -> str:
        """Run a part of the compiler on a model, uncached. Returns why it failed, if it did."""
        self.installation.require()
        self._cancelled.clear()
        program = Program("", "main", tuple(flags), file=source)
        with self.lock(exclusive=False):
            failure = self._invoke([program], self.command(source, flags, output))
        return failure.reason if failure else ""

    def command(self, source: Path, flags: Sequence[str], output: Path) -> list[str]:
        return [
            str(self.installation.path or "iree-compile"),
            str(source.absolute()),  # Or a name that starts with - or @ would be a flag.
            *flags,
            "-o",
            str(output),
        ]

    def _run(self, batch: Batch) -> tuple[dict[Program, Build], list[Batch]]:
        """Compile one batch. Returns what is settled, and smaller batches for what is not."""
        try:
            with temporary_folder() as folder:
                builds = self.compile_batch(batch, folder)
        except OSError as error:
            raise ProfilerError(f"cannot compile: {describe_os_error(error)}") from error
        failed = [program for program in batch if builds[program].failure]
        retries: list[Batch] = []
        if len(batch) > 1 and failed:
            # Halving finds a culprit in few runs, but a hang would be waited out in each.
            size = 1 if builds[failed[0]].time_limit else ceil_div(len(failed), 2)
            retries = [failed[start : start + size] for start in range(0, len(failed), size)]
            builds = {program: build for program, build in builds.items() if not build.failure}
        for program, build in builds.items():
            if build.is_transient:
                self._transient_failures[self.key(program)] = build
            else:
                self.cache.put(self.key(program), replace(build, alone=len(batch) == 1))
        return builds, retries

    def compile_batch(self, batch: Batch, folder: Path) -> dict[Program, Build]:
        first, dumps = batch[0], Dumps(folder)
        source = first.file or folder / "module.mlir"
        output, started = dumps.module, time.monotonic()
        if not first.file:
            source.write_text("\n".join(program.mlir for program in batch))
        failure = self._invoke(
            batch, self.command(source, [*first.flags, *dumps.flags(first)], output)
        )
        if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), tempfile.gettempdir())
        if failure is None and not output.is_file():
            failure = _failure("the compiler wrote no output")
        if failure:
            return {program: replace(failure, function=program.function) for program in batch}
        seconds, module = (time.monotonic() - started) / len(batch), self.cache.add_module(output)
        return {p: replace(self._inspect(p, module, dumps), seconds=seconds) for p in batch}

    def _inspect(self, program: Program, module: str, dumps: Dumps) -> Build:
        missing = dumps.missing_evidence(program)
        if program.file:
            return Build(program.function, module, missing=missing, dispatches=dumps.names())
        if missing:
            reason = f"the config did not reach code generation: no {missing[0]!r} in the IR"
            return Build(program.function, failure=Status.NOT_APPLIED, reason=reason)
        if any(flag.startswith(_REPEAT_FLAG) for flag in program.flags):
            return Build(program.function, module)  # Its kernels are those of the plain build.
        facts, broken = backend_of(self.target).review(self.target, dumps.facts(program))
        if broken:
            return Build(program.function, failure=Status.COMPILE_FAILED, reason=broken)
        return Build(program.function, module, fingerprint=dumps.fingerprint(program), facts=facts)

    def _invoke(self, batch: Batch, command: list[str]) -> Build | None:
        """Run the compiler, and return its failure if it fails."""
        options = self.options
        if len(batch) > 1:
            command.append("--verify=false")  # Checking the IR after each pass takes a quarter.
        if options.ir_log:
            command += ["--mlir-print-ir-after-all", "--mlir-disable-threading"]
        if options.on_command:
            options.on_command(shlex.join(command))
        # A batch gets a shorter time limit, since each of its programs will have another try.
        timeout = min(options.timeout, 10 + 2 * len(batch)) if len(batch) > 1 else options.timeout
        memory = max(usable_memory() // (self.jobs + 1), 2**31)
        if batch[0].file:
            memory = max(memory, min(usable_memory() * 3 // 4, 12 * batch[0].file.stat().st_size))
        with closing(Child(command, memory, environment=_ENVIRONMENT)) as child:

            def is_over(seconds: float) -> bool:
                if self._cancelled.is_set():
                    raise InterruptedError
                return child.has_exited(seconds)

            try:
                child.wait_until(is_over, timeout)
            except ChildError as error:
                failure = _failure(f"the compiler {error}", is_transient=error.is_transient)
                return replace(failure, time_limit=options.timeout)
            log = child.output()
            if options.ir_log:
                write_atomically(options.ir_log(batch[0]), log)
            if child.succeeded:
                return None
            if os.strerror(errno.ENOSPC) in log:  # Not the program's fault, so not to be cached.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), tempfile.gettempdir())
            reason = f"the compiler {child.fate}: {first_error(log)}".rstrip(": ")
            return _failure(reason, is_transient=child.was_killed or is_shortage(log[-10_000:]))


def _failure(reason: str, *, is_transient: bool = False) -> Build:
    return Build("", failure=Status.COMPILE_FAILED, reason=reason, is_transient=is_transient)
