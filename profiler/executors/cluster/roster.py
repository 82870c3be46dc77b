"""Which workers take part, and for what target."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from importlib.metadata import version
from typing import Any, TypeVar

from ...core.errors import ProfilerError, summary_of
from ...core.target import Runtime, Target
from .connection import DEVICE, Connection
from .tasks import Description, describe

Value = TypeVar("Value", bound=Hashable)
Found = TypeVar("Found")
# Dask's nanny restarts a lost worker within this time.
_WAIT_FOR_A_WORKER_SECONDS = 10


def _most_common(values: Iterable[Value]) -> Value | None:
    return next((value for value, _ in Counter(values).most_common(1)), None)


class Roster:
    def __init__(
        self,
        connection: Connection,
        flags: Mapping[str, Any],
        target: Target | None,
        tell: Callable[[str], None],
    ) -> None:
        self._connection, self._flags, self._tell = connection, flags, tell
        self._lock, self._busy = threading.RLock(), set[str]()
        self._known: set[str] = set()
        self.compilers: dict[str, int] = {}
        """This has the thread count of each worker that compiles, by its address."""
        self._measurers: dict[str, Description] = {}
        workers = self._wait(
            connection.workers, "the scheduler has no workers. Start one with `dask worker`"
        )
        answers = connection.ask(workers, describe, flags, target)
        ours = {
            a: d
            for a, d in answers.items()
            if getattr(d, "product", "") == version("dispatch-profiler")
        }
        able = [d for address, d in ours.items() if _has_device(workers[address]) and d.runtime]
        voters = able or list(ours.values())
        self.iree = _most_common(each.iree for each in voters)
        voters = [each for each in voters if each.iree == self.iree]
        chosen = _most_common(
            (d.target, d.runtime and d.runtime.device_name) for d in voters if d.target
        )
        if chosen is None:
            reasons = {
                getattr(d, "cannot_measure", "") or _software_mismatch(d, self.iree)
                for d in answers.values()
            }
            raise ProfilerError(f"no worker can take part: {'; '.join(sorted(reasons))}")
        self.target, self._device_name = chosen
        self.refresh()

    def refresh(self) -> None:
        """Forget the workers that are gone, and look at those that are new."""
        with self._lock:
            workers = self._connection.workers()
            self.compilers = {a: n for a, n in self.compilers.items() if a in workers}
            self._measurers = {a: d for a, d in self._measurers.items() if a in workers}
            self._known &= set(workers)
            if new := [address for address in workers if address not in self._known]:
                for address, answer in self._connection.ask(
                    new, describe, self._flags, self.target
                ).items():
                    self._admit(address, workers[address], answer)

    def _admit(self, address: str, worker: Mapping[str, Any], answer: Any) -> None:
        self._known.add(address)
        if reason := _software_mismatch(answer, self.iree):
            self._tell(f"The worker {address} is left out: {reason}.")
            return
        if not answer.cannot_compile:
            self.compilers[address] = worker["nthreads"]
        reason = answer.cannot_measure
        if answer.runtime and answer.runtime.device_name != self._device_name:
            reason = f"it has {answer.runtime.device_name}, and most have {self._device_name}."
        if _has_device(worker) and not reason:
            self._measurers[address] = answer
        elif _has_device(worker):
            self._tell(f"The worker {address} is left out of measuring: {reason}")
        elif answer.cannot_compile:
            self._tell(f"The worker {address} is left out: {answer.cannot_compile}")

    def live_compilers(self) -> dict[str, int]:
        def find() -> dict[str, int]:
            self.refresh()
            return self.compilers

        return self._wait(find, f"no worker can compile for {self.target}")

    @property
    def runtime(self) -> Runtime:
        return next(runtime for _, runtime in self._live_measurers())

    @property
    def devices(self) -> int:
        """Count the devices that can measure at once. Workers on one host share its CPU."""
        return len({self._device_of(address) for address, _ in self._live_measurers()})

    def take(self) -> tuple[str, Runtime, str] | None:
        """Reserve a free device. Return its worker's address, runtime and key for `give_back`."""
        with self._lock:
            for address, runtime in self._live_measurers():
                if (device := self._device_of(address)) not in self._busy:
                    self._busy.add(device)
                    return address, runtime, device
        return None

    def give_back(self, device: str) -> None:
        self._busy.discard(device)

    def _device_of(self, address: str) -> str:
        return self._measurers[address].host if self.target.backend == "cpu" else address

    def _live_measurers(self) -> list[tuple[str, Runtime]]:
        def find() -> list[tuple[str, Runtime]]:
            self.refresh()
            return [(address, d.runtime) for address, d in self._measurers.items() if d.runtime]

        cure = "Start one that has it with: dask worker ADDRESS --resources device=1"
        return self._wait(find, f"no worker can measure on {self.target}. {cure}")

    def _wait(self, find: Callable[[], Found], problem: str) -> Found:
        deadline = time.monotonic() + _WAIT_FOR_A_WORKER_SECONDS
        while not (found := find()):
            if time.monotonic() > deadline:
                raise ProfilerError(f"{problem}.")
            time.sleep(0.5)
        return found


def _has_device(worker: Mapping[str, Any]) -> bool:
    return bool(worker["resources"].get(DEVICE, 0) >= 1)


def _software_mismatch(answer: object, iree: str | None) -> str:
    """Say why a worker's software does not match, or return an empty string if it does."""
    if isinstance(answer, BaseException):
        return f"it cannot run dispatch-profiler ({summary_of(answer)})"
    product, ours = getattr(answer, "product", "unknown"), version("dispatch-profiler")
    if product != ours or not isinstance(answer, Description):
        return f"it has dispatch-profiler {product}, and this is {ours}"
    return f"it has IREE {answer.iree}, and most have {iree}" if answer.iree != iree else ""
