"""The connection to a Dask scheduler. Every wait on it can end."""

import asyncio
import pickle
import socket
import threading
import warnings
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError, wait
from contextlib import suppress
from typing import Any

import distributed

from ...core.errors import ProfilerError, quoted, summary_of
from ...core.files import describe_os_error
from .tasks import SessionLostError

DEVICE = "device"
_PATIENCE_SECONDS, _POLL_SECONDS, _SURVEY_SECONDS = 6, 1, 60


def _run(task: bytes) -> Any:
    function, arguments = pickle.loads(task)
    try:
        return function(*arguments)
    except OSError as error:  # The client would take it for a broken link.
        cause = describe_os_error(error)
        raise ProfilerError(f"on the worker {socket.gethostname()}: {cause}") from None


async def _fetch(future: distributed.Future) -> Any:
    return await future


class Connection:
    def __init__(self, address: str) -> None:
        self._address, self._closing = address, threading.Event()
        warnings.filterwarnings("ignore", module="distributed")
        try:
            self._client = distributed.Client(
                address, timeout=_PATIENCE_SECONDS, set_as_default=False
            )
        except Exception as error:  # An address, TLS and the network each fail in their own ways.
            cause = summary_of(error.__cause__ or error)
            raise ProfilerError(
                f"cannot reach the scheduler at {quoted(address)}: {cause}. "
                "Check that it runs, and the address and TLS settings."
            ) from None

    def interrupt(self) -> None:
        """End the waits of other threads."""
        self._closing.set()

    def check_open(self) -> None:
        if self._closing.is_set():
            raise CancelledError

    def close(self) -> None:
        with suppress(Exception):
            self._client.close(timeout=2)

    def workers(self) -> dict[str, Any]:
        """Describe each worker, by its address."""
        try:
            if self._client.status == "running":
                identity = self._client.sync(
                    self._client.scheduler.identity,
                    n_workers=-1,
                    callback_timeout=_PATIENCE_SECONDS,
                )
                return dict(identity["workers"])
        except (OSError, RuntimeError, CancelledError):
            pass
        raise ProfilerError(
            f"the scheduler at {self._address} is lost. What was finished is kept: start it again, "
            "then run the same command."
        )

    def ask(
        self, addresses: Collection[str], function: Callable[..., Any], *arguments: Any
    ) -> dict[str, Any]:
        """Call a function on workers, outside their queues. Return each answer or exception."""
        try:
            return dict(
                self._client.run(
                    function, *arguments, workers=list(addresses), on_error="return",
                    callback_timeout=_SURVEY_SECONDS,
                )
            )  # fmt: skip
        except Exception as error:
            self.workers()
            return dict.fromkeys(addresses, error)

    def ask_briefly(self, address: str, function: Callable[..., Any], *arguments: Any) -> None:
        """Call a clean-up function on a worker, ignoring errors and waiting only briefly."""
        with suppress(Exception):
            self._client.run(function, *arguments, workers=[address], callback_timeout=2)

    def call(
        self,
        addresses: Collection[str],
        function: Callable[..., Any],
        *arguments: Any,
        on_device: bool,
    ) -> Any:
        """Run a task on one of the workers. Raises `SessionLostError` when none of them is left."""
        try:
            future = self._client.submit(
                _run,
                pickle.dumps((function, arguments)),  # Or Dask would look for its own keys in them.
                workers=list(addresses),
                resources={DEVICE: 1} if on_device else None,
                priority=int(on_device),
                pure=False,
            )
            # The transfer is watched too: a worker may die while it holds a finished result.
            loop = self._client.loop.asyncio_loop
            fetching = asyncio.run_coroutine_threadsafe(_fetch(future), loop)
            try:
                while not self._closing.is_set():
                    if wait([fetching], _POLL_SECONDS).done:
                        return fetching.result()
                    if not self.workers().keys() & set(addresses):
                        raise SessionLostError
            finally:
                future.release()  # This ends the fetch quietly, where cancelling it logs an error.
        except (distributed.KilledWorker, CancelledError, OSError, RuntimeError) as error:
            self.workers()
            raise SessionLostError(summary_of(error)) from None
        raise CancelledError
