"""Reports in the format of LLVM's LNT, and submitting them."""

import json
import re
import threading
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from http.client import HTTPException
from typing import Any

from ..core.errors import ProfilerError, quoted, unknown
from ..core.program import Status
from ..measure.measurement import WorkloadResult

MERGES = ("reject", "replace", "append")
# LNT refuses a test's metric that it does not know, and keeps any field of a run.
HARDWARE, DRIFT = "hardware", "reference_times"
_FAILED = 1
_LONGEST_ANSWER = 1 << 24
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class SubmissionError(Exception):
    """The server did not take a report."""


def report(
    results: Sequence[WorkloadResult],
    machine: str,
    revision: str,
    started: float,
    fields: Mapping[str, str],
) -> dict[str, Any]:
    # LNT fails on a time with an offset.
    start, end = (
        moment.strftime("%Y-%m-%d %H:%M:%S")
        for moment in (datetime.fromtimestamp(started, UTC), datetime.now(UTC))
    )
    drifts = {result.name: result.drift for result in results if result.drift}
    run = {"start_time": start, "end_time": end, "llvm_project_revision": revision}
    return {
        "format_version": "2",
        "machine": {"name": machine},
        "run": {**fields, **run, DRIFT: json.dumps(drifts)},
        "tests": list(map(_test, results)),
    }


def _test(result: WorkloadResult) -> dict[str, Any]:
    test: dict[str, Any] = {"name": result.name}
    if result.compile_seconds is not None:
        test["compile_time"] = result.compile_seconds
    if result.status in (Status.COMPILE_FAILED, Status.NOT_APPLIED):
        test["compile_status"] = _FAILED
    elif result.status.failed:
        test["execution_status"] = _FAILED
    elif result.samples:
        test["execution_time"] = list(result.samples)
    return test


def check_destination(url: str, merge: str) -> None:
    try:
        parts = urllib.parse.urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ProfilerError(f"--url: {quoted(url)} is not an http or https address.")
    if merge not in MERGES:
        raise unknown("--merge", merge, MERGES)


def submit(text: str, url: str, merge: str, timeout: float) -> str:
    """Submit a report, and return the address at which its run can be seen."""
    outcome: list[tuple[int, bytes] | Exception] = []

    def post() -> None:
        try:
            outcome.append(_post(url, {"input_data": text, "merge": merge}, timeout))
        except (OSError, HTTPException, ValueError) as error:
            outcome.append(error)

    # A socket's time limit starts anew with each byte, so the whole exchange has one too.
    thread = threading.Thread(target=post, daemon=True)
    thread.start()
    thread.join(timeout)
    answer = outcome[0] if outcome else TimeoutError()
    if isinstance(answer, Exception):
        cause = getattr(answer, "reason", answer)
        if isinstance(cause, TimeoutError):
            raise SubmissionError(f"{url} did not answer within {timeout:g} s")
        raise SubmissionError(f"cannot reach {url}: {getattr(cause, 'strerror', None) or cause}")
    return _verdict(url, *answer)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Redirects are not followed, since a redirected POST loses its data."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def _post(url: str, form: Mapping[str, str], timeout: float) -> tuple[int, bytes]:
    is_local = urllib.parse.urlsplit(url).hostname in _LOOPBACK
    opener = urllib.request.build_opener(
        _NoRedirects, urllib.request.ProxyHandler({} if is_local else None)
    )
    try:
        response = opener.open(url, urllib.parse.urlencode(form).encode(), timeout)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read(_LONGEST_ANSWER)


def _verdict(url: str, status: int, body: bytes) -> str:
    """LNT answers some failures with status 200, so only its JSON is trusted."""
    try:
        answer = json.loads(body)
    except (ValueError, RecursionError):
        answer = None
    if not isinstance(answer, dict):
        title = re.search(r"<title>([^<]{0,200})", body[:100_000].decode(errors="replace"))
        page = f": {quoted(' '.join(title[1].split()))}" if title else ""
        raise SubmissionError(f"{url} answered with status {status} and no LNT result{page}")
    if answer.get("success") is not True:
        reason = str(answer.get("error") or answer.get("message") or f"status {status}").strip()
        cure = " (--merge=replace or append allows that)" if "uplicate" in reason else ""
        raise SubmissionError(
            f"{url} refused the report: {quoted(reason.splitlines()[-1], 300)}{cure}"
        )
    return str(answer.get("result_url") or url)
