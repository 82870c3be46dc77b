"""Converting kernels to linalg: in parallel, in child processes, and cached by content."""

import hashlib
import json
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from ...core.child import ChildError
from ...core.errors import ProfilerError
from ...core.files import write_atomically
from ...core.helper import Helper
from ...core.limits import usable_memory
from ...toolchain.compiler import Compiler
from .spec import Converted, Request

_STARTING_SECONDS = 300
_HERE = Path(__file__).parent


class Converter:
    def __init__(self, compiler: Compiler, timeout: float, memory_bytes: int | None = None) -> None:
        self._compiler, self._timeout = compiler, timeout
        memory = memory_bytes or max(usable_memory() // (compiler.jobs + 1), 2**31)
        self._helpers = [Helper("kernel", memory_bytes=memory) for _ in range(compiler.jobs)]
        self._idle: queue.LifoQueue[Helper] = queue.LifoQueue()
        for helper in self._helpers:
            self._idle.put(helper)
        self._pool = ThreadPoolExecutor(compiler.jobs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for helper in self._helpers:
            helper.interrupt()
        self._pool.shutdown()
        for helper in self._helpers:
            helper.close()

    def convert(self, requests: Sequence[Request]) -> Iterator[Converted | str]:
        """Convert each kernel in order. A failure is given as its reason."""
        return self._pool.map(self._convert, requests)

    def call(self, function: Any, *arguments: Any) -> Any:
        helper = self._idle.get()
        try:
            with self._compiler.lock(exclusive=False):
                helper.call(_STARTING_SECONDS, _import_torch)  # Not on the kernel's time.
                return helper.call(self._timeout, function, *arguments)
        finally:
            self._idle.put(helper)

    def _convert(self, request: Request) -> Converted | str:
        try:
            place = self._compiler.cache.folder / f"{self._key(request)}.kernel.json"
            with suppress(OSError, ValueError, TypeError):
                stored = {
                    key: _tuples(value) for key, value in json.loads(place.read_bytes()).items()
                }
                return replace(Converted(**stored), was_cached=True)
            converted: Converted = self.call(
                _convert, replace(request, bin_dir=self._compiler.options.bin_dir)
            )
        except (ChildError, ProfilerError, OSError) as error:
            return str(error)
        write_atomically(place, json.dumps(asdict(converted)))
        return converted

    def _key(self, request: Request) -> str:
        nameless = replace(request, spec=replace(request.spec, path=Path(), name=""))
        parts = (nameless, _converter_digest(), self._compiler.installation.identity)
        return hashlib.sha256(request.spec.path.read_bytes() + repr(parts).encode()).hexdigest()[
            :32
        ]


@cache
def _converter_digest() -> str:
    files = [*_HERE.glob("in_torch/*.py"), *_HERE.parents[1].glob("models/importers/**/*.py")]
    code = b"".join(file.read_bytes() for file in sorted(files))
    return hashlib.sha256(code + version("torch").encode()).hexdigest()


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _import_torch() -> None:
    import_module(".in_torch.tracing", __package__)


def _convert(request: Request) -> Converted:
    from .in_torch.tracing import convert

    return convert(request)
