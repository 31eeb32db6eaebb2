"""Open reports in headless Chromium: no console error, no network request, and a usable table of 50,000 tensors.

    .venv/bin/uv run --no-project --with playwright benchmarks/report_in_browser.py [PAGE.html ...]

Needs `chromium` on PATH, or its path in CHROMIUM. Pages given as arguments get the console and network checks too.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import math
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright

from alignment.cli.main import main as align
from alignment.dump.keys import Key
from alignment.report.run_page import write_run_report
from alignment.result import Finding, HeatMap, Result, Row, Side

ODD_NAME = "=1+1</script><script>alert(1)</script><img src=x>"


def large_result(tensors: int) -> Result:
    """Every tensor has a name of its own, which is the worst case for the page's size."""
    noise = random.Random(0)
    rows = []
    for place in range(tensors - 1):
        bad = place >= tensors // 2
        error = 10 ** noise.gauss(-6 if bad else -15, 0.4)
        key = Key(1, 0, "output", f"model.layers.{place // 1000}.mlp.experts.{place % 1000}.down_proj")
        rows.append(Row(key, "diverged" if bad else "rounding", error / 2, error, 1e-10, (0, 17, 3)))
    rows.append(Row(Key(2, None, "grad", ODD_NAME), "diverged", math.nan, math.nan, 1e-10, problem="nonfinite"))
    heat_map = HeatMap(rows="token", columns="channel", extent=(2, 2), cells=[[0, 1e-6], [math.nan, 1e-7]])
    return Result(
        case=ODD_NAME,
        verdict="diverged",
        compared=tensors,
        differing=sum(row.status == "diverged" for row in rows),
        findings=[Finding(step=2, phase="backward", name=ODD_NAME, cause=ODD_NAME, heat_map=heat_map)],
        sides={"torch": Side(losses={1: 5.5, 2: 5.4}), ODD_NAME: Side(losses={1: 5.5, 2: math.nan})},
        rows=rows,
    )


@contextlib.contextmanager
def timed(what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{what:<44}{time.perf_counter() - start:6.2f} s")


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"FAILED: expected {wanted!r}, found {found!r}")


@contextlib.contextmanager
def watched(browser: Browser, path: Path) -> Iterator[Page]:
    """An open page. Leaving fails if it logged, threw, opened a dialog, asked for anything or overflows sideways."""
    page = browser.new_page(viewport={"width": 1200, "height": 900})
    url = path.resolve().as_uri()
    problems: list[str] = []
    page.on("console", lambda message: problems.append(f"console: {message.text}"))
    page.on("pageerror", lambda error: problems.append(f"exception: {error}"))
    page.on("dialog", lambda dialog: (problems.append(f"dialog: {dialog.message}"), dialog.dismiss()))
    page.on("request", lambda request: request.url == url or problems.append(f"request: {request.url}"))
    with timed(f"open {path.name} ({path.stat().st_size / 1e6:.2f} MB)"):
        page.goto(url)
    yield page
    expect(page.evaluate("document.documentElement.scrollWidth > innerWidth"), False)
    expect(problems, [])
    page.close()


def check_table(page: Page, result: Result) -> None:
    def shown() -> str:
        return page.inner_text("#shown")

    def first_name() -> str | None:
        return page.locator("#rows .name").first.text_content()

    expect(page.inner_text("h1"), f"Diverged {ODD_NAME}")
    expect(shown().split(" of ")[1], f"{result.differing:,}")
    page.select_option("#status", "")
    expect(shown().split(" of ")[1], f"{result.compared:,}")
    page.click("#next")
    expect(first_name(), result.rows[25].key.name)
    with timed("filter by words"):
        page.fill("#words", "EXPERTS.7. -layers.0.")
        matching = sum("experts.7." in row.key.name and "layers.0." not in row.key.name for row in result.rows)
        expect(shown().split(" of ")[1], f"{matching:,}")
    page.fill("#words", "no such name")
    expect(shown(), "No tensor matches")
    page.fill("#words", "")
    with timed("sort by error"):
        page.select_option("#order", "error")
        expect(first_name(), ODD_NAME)
    page.select_option("#phase", "backward")
    expect(shown().split(" of ")[1], "1")
    page.fill("#step", "1")
    expect(shown(), "No tensor matches")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", metavar="PAGE.html", nargs="*", type=Path)
    parser.add_argument("--tensors", type=int, default=50_000)
    args = parser.parse_args()
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or sys.exit("chromium is not on PATH")
    result = large_result(max(args.tensors, 2000))
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = Path(scratch)
        with timed(f"write a page of {result.compared:,} tensors"):
            write_run_report(result, folder, folder / "large.html")
        write_run_report(Result(verdict="error", error=ODD_NAME), folder, folder / "error.html")
        result.save(folder / "run")
        with contextlib.redirect_stdout(io.StringIO()):
            expect(align(["report", f"{folder}/run", "--history", f"{folder}/history", "--out", scratch]), 1)

        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        with watched(browser, folder / "large.html") as page:
            check_table(page, result)
        for path in (folder / "error.html", folder / "report.html", *args.pages):
            with watched(browser, path) as page:
                expect(page.locator("h1").count(), 1)
    print("No console message, no request, and every name stayed text.")


if __name__ == "__main__":
    main()
