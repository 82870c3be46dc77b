"""The report, in headless Chromium."""

import os
import random
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright
from support import cli

from profiler.core.program import Status
from profiler.measure.measurement import WorkloadResult
from profiler.results.store import Phase, Run, Store

CHROMIUM = shutil.which("chromium")
HOSTILE = "</script><img src=x onerror=alert(1)>"
pytestmark = pytest.mark.skipif(not CHROMIUM and not os.getenv("CI"), reason="no chromium on PATH")


def fill_store(path, count):
    """Add made-up trials, a failure and a model to a real search."""
    with Store(path) as store:
        (setting,) = store.settings()
        (operation,) = store.operations(setting.key)
        last = store.records(setting.key, operation)[-1]
        run, program, pick = (
            Run(last.run, setting.key),
            store.program(last.program),
            random.Random(0),
        )
        store._database.execute("PRAGMA synchronous = OFF")
        for index in range(count):
            config = last.measurement.dispatch.config.of(
                "blocked", mr=index % 14 + 1, kc=8 << index % 6, nc=index
            )
            dispatch = replace(last.measurement.dispatch, config=config)
            trial = replace(
                last.measurement,
                dispatch=dispatch,
                status=Status.UNVERIFIED,
                samples=(pick.uniform(1, 2),),
            )
            store.add(run, Phase.SEARCH, trial, replace(program, mlir=""))
        store.add(
            run,
            Phase.SEARCH,
            replace(trial, status=Status.WRONG, samples=(), reason=HOSTILE),
            program,
        )
        op = {"name": "<b>op", "count": 2, "default_ms": 3.0, "runtime_ms": 1.0}
        notes = {"winner": "tuned", "builds": {"tuned": 0.002, "default": 0.007}, "ops": [op]}
        notes["profile"] = {"dispatches": [{"name": "<i>gather", "total_ms": 2.0}]}
        notes["sizes_ms"] = {"tuned": {"rows=1": 1.0, "rows=64": 4.0}}
        notes["profile"]["runtime_ms"], notes["peers"] = 2.0, {"<u>peer": 2.5}
        part = {"name": "<s>part", "nodes": [], "precision": "int8", "saved_ms": 1.0, "error": None}
        trials = [{"parts": 1, "error": 0.04, "speedup": 2.0}]
        notes["precision"] = {"error": 0.02, "max_error": 0.03, "parts": [part], "trials": trials}
        store.add_workload(run, WorkloadResult("model", HOSTILE, Status.VERIFIED, notes=notes))


@pytest.mark.slow
def test_it_opens_offline_keeps_text_as_text_and_handles_20000_trials(tmp_path):
    cli(
        tmp_path,
        "tune",
        "matmul_64x64x64_f32",
        "--device=cpu",
        "--budget=1",
        f"--tags=note:{HOSTILE}",
    )
    fill_store(tmp_path / "generated/results.sqlite", 20_000)
    cli(tmp_path, "report", "--output=report.html")
    address, events = (tmp_path / "report.html").as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(str(error)))
        page.on("dialog", lambda dialog: events.append("a dialog"))
        page.on(
            "request",
            lambda request: events.append(
                request.url[:60] * request.url.startswith(("http", "file"))
            ),
        )
        page.goto(address)
        expect(page.locator(".js-plotly-plot")).to_have_count(9)
        expect(page.locator("#headlines")).to_contain_text("3.50×")
        expect(page.locator("#models")).to_contain_text("<i>gather")
        expect(page.locator("#models")).to_contain_text("rows=64")
        for text in ("<u>peer", "<s>part", "plans tried"):
            expect(page.locator("#models")).to_contain_text(text)
        expect(page.locator("#roofline")).to_contain_text("GB/s")
        expect(page.locator("#rivals")).to_contain_text("numpy")
        expect(page.locator("#models h3")).to_have_text(HOSTILE)
        expect(page.locator("#models")).to_contain_text("2 × <b>op")
        rows = page.locator("#trials tbody tr")
        expect(rows).to_have_count(100)
        for _ in ("ascending", "descending"):
            page.locator("#trials th button", has_text="GFLOP/s").click()
        expect(rows.first).not_to_contain_text("unverified")
        page.locator("#trials input").fill("blocked _nc19999")
        expect(rows).to_have_count(2)
        page.locator("#trials select").select_option("any failure")
        expect(rows.locator("td").last).to_have_text(HOSTILE)
        page.locator("#winners summary").click()
        expect(page.locator("#winners pre").last).to_contain_text("func.func @main")
    assert list(filter(None, events)) == [address[:60]]
