"""The pages in Chromium, on a phone and on a desktop, with the keyboard alone.

It needs `chromium` on PATH and the package `playwright`, which ./build.sh does not install.
"""

import shutil
from pathlib import Path

import pytest

from alignment.dump.keys import Key
from alignment.result import Row

playwright = pytest.importorskip("playwright.sync_api")

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
LONG = "model.language_model.layers.11.self_attn.indexer.compressor.q_a_layernorm"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture(params=[390, 1280])
def page(browser, request, make_result, night):
    """A history of five nights, in which no two failures are alike."""
    rows = [Row(Key(1, 0, "output", f"layers.{n}.norm"), "diverged", 10.0**-n, 10.0**-n, 1e-10) for n in range(30)]
    rows.append(Row(Key(1, None, "grad", "embed.weight"), "rounding", 1e-15, 1e-15, 1e-10))
    last = {"rows": rows, "native_names": {"layers.7.norm": ["decoder.seventh"]}, "rerun": f"align run --set a={LONG}"}
    for verdict, fields in (("rounding", {}), ("diverged", {}), ("error", {}), ("diverged", {"module": "gate"})):
        night(make_result(verdict, **fields), make_result(case="other"))
    night(make_result("diverged", module=LONG, **last))
    problems = []
    with browser.new_context(viewport={"width": request.param, "height": 800}) as context:
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.goto(Path("report/report.html").resolve().as_uri())
        yield page
    assert not problems


def tab_to(page, selector):
    for _ in range(80):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"Tab does not reach {selector}")


def follow(page, selector):
    tab_to(page, selector)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def names(page):
    return page.locator("#rows .name span").all_text_contents()


def test_every_page_fits_the_screen_and_keeps_its_text_readable(page):
    assert page.locator("a.cell").first.bounding_box()["width"] >= 24
    for path in Path("report").rglob("*.html"):
        page.goto(path.resolve().as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
        heights = page.eval_on_selector_all("svg text", "all => all.map(it => it.getBoundingClientRect().height)")
        assert all(height >= 10 for height in heights if height)


def test_a_cell_leads_to_its_run_and_the_run_leads_back(page):
    follow(page, "a.cell.error")
    assert "paddle crashed" in page.inner_text("main")
    follow(page, "header nav a")
    tab_to(page, ".earlier summary")
    page.keyboard.press("Enter")
    assert page.locator(".earlier .module").first.inner_text() == "gate"


def test_the_latest_command_is_copied(page):
    tab_to(page, ".command button")
    page.keyboard.press("Enter")
    playwright.expect(page.locator(":focus")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == f"align run --set a={LONG}"


def test_the_table_filters_sorts_and_survives_back(page):
    follow(page, ".episode h2 a")
    tab_to(page, "#words")
    for words, name in (("seventh", "layers.7.norm"), ("rounding", "embed.weight"), ("backward", "embed.weight")):
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.type(words)
        assert names(page) == [name]
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type("forward")
    tab_to(page, "[data-column=l2] button")
    for _ in range(2):
        page.keyboard.press("Enter")
    assert names(page)[:2] == ["layers.29.norm", "layers.28.norm"]
    tab_to(page, "#next")
    page.keyboard.press("Enter")
    before = names(page)
    assert before == [f"layers.{n}.norm" for n in (4, 3, 2, 1, 0)]
    page.go_back()
    page.go_forward()
    assert (page.input_value("#words"), names(page)) == ("forward", before)
