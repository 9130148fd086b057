"""The report and the service in Chromium, on a laptop's screen."""

import json
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from fmhatune.report import page as report
from fmhatune.report.views import Views
from fmhatune_kernels.problem import Problem
from support.stored import STUDY, add

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
MARKUP = '</script><img src=x onerror="document.title=1"><a href="x">b</a>'
ROWS = "[data-anchor=variants] tbody tr"
expect.set_options(timeout=90_000)


@pytest.fixture
def page():
    """It fails the test if the console shows an error, or if anything is asked of another machine."""
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser, trouble = playwright.chromium.launch(executable_path=CHROMIUM, args=flags), []
        page = browser.new_page(viewport={"width": 1366, "height": 768}, permissions=["clipboard-read"])
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.on("request", lambda r: r.url.startswith(("file:", "data:", "http://127.0.0.1:")) or trouble.append(r.url))
        yield page
        assert not [line for line in trouble if "ERR_CONNECTION" not in line]


@contextmanager
def serving(db="results.db"):
    command = [sys.executable, "-m", "fmhatune", "serve", "--port", "0", "--db", db]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def open_report(page):
    Path("report.html").write_text(report.page(Views("results.db")), encoding="utf-8")
    page.goto(Path("report.html").absolute().as_uri())


def choose_part(page, part, value):
    page.get_by_role("group", name=part).get_by_role("button", name=value, exact=True).click()


def choose_card(page, text):
    page.select_option("#card", page.locator("#card option", has_text=text).first.get_attribute("value"))


def click_on(shape):
    """Plotly takes clicks on a layer above its shapes."""
    shape.evaluate("shape => shape.scrollIntoView({block: 'center'})")
    shape.click(force=True, delay=100)


def test_recorded_results_answer_on_the_first_screen_and_every_view_has_an_address(page, h200, tune):
    title, panel = page.locator("[data-anchor=best] h2"), page.locator("#variant-view")
    with serving() as address:
        page.goto(address)
        expect(title).to_have_text("hd 64, 4k")
        best = tune("best --hd 64 --seq 4k --json").json
        for text in (
            f"{best['tflops']:.1f}",
            "Lead over FlashAttention-4",
            "Lead over cuDNN",
            "Measured on",
            "Copy JSON",
        ):
            expect(page.locator("[data-anchor=best]").get_by_text(text).first).to_be_in_viewport(ratio=1)
        expect(page.locator("[data-anchor=best] tbody")).to_be_in_viewport(ratio=1)
        page.get_by_text("Copy JSON").click()
        with page.expect_download() as download:
            page.get_by_text("Download JSON").click()
        taken = page.evaluate("navigator.clipboard.readText()"), download.value.path().read_text()
        assert list(map(json.loads, taken)) == [best["config"]] * 2

        knobs = [row.split()[:2] for row in page.locator("[data-anchor=knobs] tbody tr").all_inner_texts()]
        assert (knobs[0], knobs.index(["ctas", "0.6%"])) == (["p_path", "12%"], 8)

        choose_part(page, "Head size", "128")
        expect(title).to_have_text("hd 128, 4k")
        cells = [row.split("\t") for row in page.locator(ROWS).all_inner_texts()]
        assert {row[4].partition(",")[0] for row in cells if row[3]} == {"final race"}
        assert cells[9][:4] == ["10", "729.7", "96.5%", ""]
        page.locator(ROWS).nth(9).click()
        expect(panel.locator(".fact strong").first).to_have_text("729.7")
        assert "775.1" not in panel.inner_text()

        page.reload()
        expect(panel.locator(".fact strong").first).to_have_text("729.7")
        page.go_back()
        expect(panel).to_be_hidden()
        click_on(page.locator("[data-anchor=variants] .scatterlayer .trace").first.locator(".point").last)
        expect(panel.locator(".fact strong").first).to_have_text(cells[-1][1])
        page.keyboard.press("Escape")
        page.locator("#card-view tbody tr", has_text="hd 256, 1k, causal").click()
        expect(title).to_have_text("hd 256, 1k, causal")
        expect(title).to_be_in_viewport()
        page.get_by_role("link", name="Variants").click()
        choose_part(page, "Length", "4k")
        expect(title).to_have_text("hd 256, 4k, causal")
        expect(page.locator("[data-anchor=variants] h2")).to_be_in_viewport()

    choose_part(page, "Head size", "64")
    expect(page.locator("#trouble")).to_contain_text("does not answer")
    expect(page.locator("#problem-view")).to_be_empty()


def test_a_report_has_each_variant_or_says_so_and_text_stays_text(page, emulated, decoded, monkeypatch):
    monkeypatch.setattr(report, "_MOST_VARIANTS", 15)
    stale = replace(STUDY, source_hash="older", label=MARKUP)
    add(stale, config={"tile_n": MARKUP, MARKUP: 1}, time_us=90.0)
    add(stale, config={"tile_n": 1, MARKUP: 1}, status="wrong", time_us=None, detail=MARKUP)
    for tile_n in range(10):
        add(config={"tile_n": tile_n}, time_us=100.0 + tile_n)
    open_report(page)
    page.locator(ROWS).nth(5).click()
    expect(page.locator("#variant-view pre").first).to_contain_text('{"tile_n":5}')
    page.select_option("#variant", index=9)
    expect(page.locator("#variant-view")).to_contain_text("no room for the details of this variant")

    choose_card(page, "mine")
    expect(page.locator(".fact").first).to_contain_text("GB/s")

    choose_card(page, "in the emulator")
    expect(page.locator("#banner")).to_have_class("emulated")
    expect(page.locator("#card-view")).to_contain_text("estimated TFLOP/s")
    expect(page.locator("[data-anchor=why] .bars .point").first).to_be_visible()
    page.get_by_text("Details").click()
    expect(page.locator("#variant-view")).to_contain_text("tensor memory (columns)")

    choose_card(page, MARKUP)
    expect(page.locator("[data-anchor=failures] td", has_text=MARKUP).first).to_be_visible()
    expect(page.locator("#banner")).to_have_class("stale")
    assert (page.title(), page.locator("img, main a").count()) == ("fmhatune results", 0)


def test_the_service_fills_from_its_own_command_and_stays_put_as_a_search_runs(page, tune, script):
    with serving("new.db") as address:
        page.goto(address)
        assert tune("", *shlex.split(page.inner_text("pre"))[1:], "--trials", 1, "--config", "{}").status == 0
        expect(page.locator(ROWS)).to_have_count(1)

        study = replace(STUDY, problem=Problem.of(128, 1024))
        for tile_n in range(30):
            add(study, "new.db", config={"tile_n": tile_n}, time_us=100.0 + tile_n)
        expect(page.locator("#news")).to_contain_text("A new card: NVIDIA H100")
        expect(page.locator(ROWS)).to_have_count(1)
        page.locator("#news a").click()
        expect(page.locator(ROWS)).to_have_count(30)

        state = """() => {
            const section = document.querySelector("[data-anchor=variants]");
            const zoom = section.querySelector(".js-plotly-plot").layout.xaxis.range;
            return [scrollY, section.querySelector(".scroller").scrollTop, zoom, `${getSelection()}`, location.hash];
        }"""
        plot = page.locator("[data-anchor=variants] .nsewdrag").first
        plot.drag_to(plot, source_position={"x": 40, "y": 30}, target_position={"x": 140, "y": 90}, force=True, steps=3)
        page.locator(ROWS).nth(25).click()
        expect(page.locator("#variant-view")).to_contain_text("tile_n=25")
        page.evaluate("getSelection().selectAllChildren(document.querySelector('tr[aria-current=true]').lastChild)")
        before = page.evaluate(state)
        assert (before[1] > 0, before[2][1] < 20, before[3]) == (True, True, "tile_n=25")
        add(study, "new.db", config={"tile_n": 30}, time_us=200.0)
        expect(page.locator(ROWS)).to_have_count(31)
        assert page.evaluate(state) == before
