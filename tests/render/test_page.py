"""report.html in a real browser."""

import shutil

import pytest

from gradscope.render.folder import render_files

from .builders import blocks_record, hostile_report, report_of, stale_report

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
expect = playwright.expect


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        pytest.skip("there is no chromium on the PATH")
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=executable)
        yield chromium
        chromium.close()


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a report, and fails the test if the page logs an error or asks for anything but itself."""
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    path = tmp_path / "report.html"
    problems = []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url != path.as_uri() and problems.append(request.url))

    def open_report(report):
        path.write_bytes(render_files(report).files["report.html"])
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert problems == []


def test_a_node_shows_its_facts_and_a_line_lights_its_nodes(open_page):
    page = open_page(stale_report())
    page.click("#canvas .failing")
    for fact in ("self.lstm(x, hidden)", "model(batch, hidden)", "self [4, 8], 128 B", "model.lstm.weight [8, 8]"):
        expect(page.locator("#details")).to_contain_text(fact)
    expect(page.locator(".excerpt.lit")).to_contain_text("train.py:3")

    page.click("#source pre:has-text('self.head')")
    expect(page.locator("#canvas .node.lit")).to_contain_text("model.head")
    page.click(".excerpt:has-text('made here')")
    expect(page.locator("#canvas .node.lit")).to_have_count(2)


def test_search_pan_and_zoom(open_page):
    page = open_page(stale_report())
    page.fill("#search", "mseloss")
    expect(page.locator("#canvas .node.lit")).to_have_count(1)

    node = page.locator("#canvas .root")
    start = node.bounding_box()
    page.mouse.move(start["x"] + 20, start["y"] + 20)
    page.mouse.down()
    page.mouse.move(start["x"] + 70, start["y"] + 20)
    page.mouse.up()
    assert node.bounding_box()["x"] == pytest.approx(start["x"] + 50, abs=1)
    expect(page.locator("#details")).to_be_hidden()

    page.click("#zoom-in")
    assert node.bounding_box()["width"] == pytest.approx(1.3 * start["width"], abs=1)
    page.click("#fit")
    assert node.bounding_box() == pytest.approx(start, abs=1)


def test_a_module_closes_and_opens(open_page):
    page = open_page(report_of(blocks_record(6)))
    nodes = page.locator("#canvas .node")
    expect(nodes).to_have_count(6)
    page.click("#canvas .closable text:has-text('layers.0 to layers.5')")
    expect(nodes).to_have_count(4)
    page.click("#canvas .folded")
    page.click("text=Open this module")
    expect(nodes).to_have_count(6)
    page.click("#canvas .closable text:text-is('model')")
    expect(nodes).to_have_count(2)
    page.dblclick("#canvas .folded")
    expect(nodes).to_have_count(4)


def test_the_rest_of_the_page(open_page):
    page = open_page(stale_report())
    page.select_option("#view", label="Last iteration")
    expect(page.locator("#canvas")).to_contain_text("Iteration 2")
    page.click("#plots .marker circle >> nth=0")
    expect(page.locator("#canvas .failing")).to_be_visible()
    expect(page.locator("#plots figure")).to_have_count(4)
    expect(page.locator("#parameters tr:has-text('model.head.weight') .no")).to_have_count(3)
    expect(page.locator("#parameters tr:has-text('model.lstm.weight') .yes")).to_have_count(3)

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.click("#theme")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_users_text_stays_text(open_page):
    page = open_page(hostile_report())
    page.click("#canvas .failing")
    for part in (".finding h2", ".finding pre", "#details", "#source", "#plots", "#parameters", "header"):
        expect(page.locator(part)).to_contain_text("</script><img src=x>")
    expect(page.locator("img")).to_have_count(0)


def test_every_finding_is_in_sight_on_a_small_screen(open_page):
    report = stale_report()
    page = open_page(report_of(report.records[0], *report.findings * 4))
    page.set_viewport_size({"width": 1366, "height": 768})
    expect(page.locator("#finding-4")).not_to_be_in_viewport()
    entry = page.locator(".index a").last
    expect(entry).to_be_in_viewport(ratio=1)
    entry.click()
    expect(page.locator("#finding-4.shown h2")).to_be_in_viewport(ratio=1)
    expect(page.locator("header")).to_be_in_viewport(ratio=1)
