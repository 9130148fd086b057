"""The report and the service in Chromium."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from support.stored import STUDY, add

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
MARKUP = '</script><img src=x onerror="document.title=1"><a href="x">b</a>'
expect.set_options(timeout=90_000)


@pytest.fixture
def page():
    """It fails the test if the console shows an error, or if anything is asked of another machine."""
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page, trouble = playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_page(), []
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.on("request", lambda r: r.url.startswith(("file:", "data:", "http://127.0.0.1:")) or trouble.append(r.url))
        yield page
        assert not trouble


@pytest.fixture
def address():
    command = [sys.executable, "-m", "fmhatune", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def choose(page, selector, text):
    page.select_option(selector, page.locator(f"{selector} option", has_text=text).first.get_attribute("value"))


@pytest.mark.parametrize("front", ["report", "service"])
def test_figures_draw_and_selectors_work(request, page, tune, shipped, emulated, front):
    stale = replace(STUDY, source_hash="older", label=MARKUP)
    add(stale, config={"tile_n": MARKUP, MARKUP: 1})
    add(stale, status="wrong", time_us=None, detail=MARKUP)
    if front == "report":
        assert tune("report").status == 0
    page.goto(Path("report.html").absolute().as_uri() if front == "report" else request.getfixturevalue("address"))
    expect(page.locator("#banner")).to_have_class("measured")
    expect(page.locator("#card-view .bars .point").first).to_be_visible()
    choose(page, "#problem", "hd=128 seq=4096")
    expect(page.locator("#variant-view pre")).to_contain_text("--hd 128 --seq 4096")
    expect(page.locator("#problem-view .scatterlayer .point").first).to_be_visible()
    first = page.inner_text("#variant-view pre")
    page.select_option("#variant", index=1)
    expect(page.locator("#variant-view pre")).not_to_have_text(first)

    choose(page, "#card", "in the emulator")
    expect(page.locator("#variant-view")).to_contain_text("tensor memory (columns)")
    expect(page.locator("#banner")).to_have_class("emulated")
    expect(page.locator("#card-view")).to_contain_text("estimated TFLOP/s")

    choose(page, "#card", MARKUP)
    expect(page.locator("#problem-view td", has_text=MARKUP).first).to_be_visible()
    expect(page.locator("#banner")).to_have_class("stale")
    assert (page.title(), page.locator("img, a").count()) == ("fmhatune results", 0)


def test_the_service_fills_as_a_search_runs(page, address):
    page.goto(address)
    expect(page.locator("pre")).to_contain_text("tune fmha")
    for count in (1, 2):
        add(config={"tile_n": count})
        expect(page.locator("#variant option")).to_have_count(count)
