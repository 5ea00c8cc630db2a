"""The HTML page, in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from compmode.reports import page as html
from compmode.reports.store import merging, reading
from tests.reports.making import HOSTILE, HOSTILE_SHOWN, Writer, job, report

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PIXEL = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data].slice(0, 3)"
RED_PIXELS = """canvas => {
    const d = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data;
    let n = 0;
    for (let i = 0; i < d.length; i += 4) n += d[i] > 200 && d[i + 1] < 60;
    return n;
}"""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a file. The test fails if the page throws, shows a dialog or loads anything else."""
    page, trouble, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: trouble.append(error.message))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: requests.append(request.url))

    def go(path):
        page.goto(path.as_uri())
        return page

    yield go
    page.close()
    assert (trouble, len(requests)) == ([], 1)


def test_the_culprit_its_heat_map_the_plots_and_the_tree(tmp_path, visit):
    ops = [("aten.relu", "stem"), ("aten.mm", "layers.1.up", "culprit", 0.4), ("aten.add", "layers.10")]
    page = visit(report(tmp_path, ops))
    expect(page.locator("#verdict")).to_have_text("mismatch")
    card = page.locator("#failure-0")
    for text in ("aten.mm in layers.1.up", "column 1 is wrong", "model.py:88", "y = layer(x)"):
        expect(card).to_contain_text(text)
    clean, wrong, stray = (card.locator("canvas").evaluate(PIXEL, at) for at in ([0, 0], [1, 0], [1, 1]))
    assert (clean, wrong, stray) == ([247, 248, 250], [165, 15, 40], [123, 47, 224])
    assert page.locator("#plot-local").evaluate(RED_PIXELS) > 20

    page.locator("#modules").get_by_title("layers.1: culprit").click()
    expect(page.locator("#rows .row")).to_have_count(1)
    page.locator("#plot-drift").click(position={"x": 100, "y": 70})
    expect(page.locator("#rows .row")).to_have_count(3)
    expect(page.locator("#rows .chosen")).to_contain_text("aten.relu")


def test_100_000_calls_are_all_there_and_few_are_drawn(tmp_path, visit):
    writer = Writer(tmp_path)
    for call in range(99_999):
        writer.op(f"aten.op{call % 10}x", f"layers.{call % 40}.mlp", error=0.3 if call == 77_776 else 1e-3)
    page = visit(writer.op("lib.needle", "head", "culprit", 0.1).close())
    matches, rows = page.locator("#matches"), page.locator("#rows .row")
    expect(matches).to_have_text("100,000 of 100,000")
    page.locator("#viewport").evaluate("e => e.scrollTop = e.scrollHeight")
    expect(rows.last).to_contain_text("lib.needle")
    assert page.locator("*").count() < 1000

    page.select_option("#order", "local")
    expect(rows.first).to_contain_text("77777")
    page.fill("#filter", "OP3x layers.13.")
    expect(matches).to_have_text("2,500 of 100,000")
    page.fill("#filter", "")
    page.select_option("#status", "culprit")
    expect(rows).to_have_count(1)


def test_a_run_too_long_for_the_page_is_thinned_and_says_so(tmp_path, visit, monkeypatch):
    monkeypatch.setattr(html, "_MOST_CALLS", 10)
    page = visit(report(tmp_path, [()] * 55 + [("lib.needle", "", "culprit")] + [()] * 44))
    expect(page.locator("#calls")).to_contain_text("one call in 10")
    expect(page.locator("#rows .row")).to_have_count(11)
    expect(page.locator("#rows .culprit")).to_contain_text("lib.needle")


def test_names_and_source_stay_text(tmp_path, visit):
    writer = Writer(tmp_path)
    texts = dict.fromkeys(("source", "detail", "diagnosis", "reproducer", "kind"), HOSTILE)
    writer.op(HOSTILE, HOSTILE, "culprit", **texts).op("<!--<script>", "__proto__.constructor", "culprit")
    writer.op(HOSTILE, "", "unchecked", reason=HOSTILE).tally.notes["topic"] = HOSTILE
    page = visit(writer.close())
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    for selector in (
        "#failure-0 h3",
        "#failure-0 .source code",
        ".diagnosis",
        ".notice",
        "#rows",
        "#modules",
    ):
        expect(page.locator(selector).first).to_contain_text(HOSTILE_SHOWN)
    page.fill("#filter", "[/bold][")
    expect(page.locator("#matches")).to_have_text("2 of 3")


def test_a_run_that_died_before_any_op_ended(tmp_path, visit):
    writer = Writer(tmp_path)
    writer.recorder.begin(1, "aten.conv", "stem", 0)
    page = visit(html.write(reading.load(tmp_path / "report.sqlite")))
    writer.close(keep=False)
    expect(page.locator("#verdict")).to_have_text("unfinished")
    expect(page.locator(".severe")).to_contain_text("Last op begun: aten.conv in stem")


def test_the_calls_of_one_rank_can_be_picked_out(tmp_path, visit):
    job(tmp_path, [("aten.add", "layers.1")] * 3, [("aten.add", "layers.0"), ("aten.mm", "", "culprit")])
    page = visit(html.write(merging.load(reading.locate(tmp_path))))
    expect(page.locator("#failure-0 h3")).to_have_text("aten.mm on rank 1")
    page.fill("#filter", "rank 1")
    expect(page.locator("#rows .dot")).to_have_text(["ok, rank 1", "culprit, rank 1"])


def test_imprecise_calls(tmp_path, visit):
    page = visit(report(tmp_path, [("aten.mm", "a"), (HOSTILE, "b", "imprecise", 0.012, HOSTILE)]))
    expect(page.locator("h1")).to_contain_text("ok 2 op calls checked")
    expect(page.locator("h1")).to_contain_text("1 imprecise")
    expect(page.locator("#imprecise td")).to_have_text([HOSTILE_SHOWN, "b", "1", "0.012", HOSTILE_SHOWN])
    page.locator("#modules").get_by_title("b: imprecise").click()
    expect(page.locator("#rows .row.imprecise")).to_have_count(1)
