"""The findings and the graph of report.html, in a real browser."""

from dataclasses import replace

import pytest

from gradscope.findings import Annotation

from .builders import blocks_record, hostile_report, report_of, stale_report

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect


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

    page.click("#fit")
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


def test_the_table_of_parameters_and_the_theme(open_page):
    page = open_page(stale_report())
    expect(page.locator("#parameters tr:has-text('model.head.weight') .no")).to_have_count(3)
    expect(page.locator("#parameters tr:has-text('model.lstm.weight') .yes")).to_have_count(3)

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.click("#theme")
    page.reload()
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_users_text_stays_text(open_page):
    page = open_page(hostile_report())
    page.click("#canvas .failing")
    for part in (".finding h2", ".finding pre", "#details", "#source", "#heat", "#modules", "#parameters", "header"):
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


def three_findings():
    """The second has no graph, and the third has one of its own and a row in the tables."""
    report = stale_report()
    first = report.findings[0]
    second = replace(first, code="not-optimized", excerpt=None)
    return report_of(report.records[0], first, second, replace(first, code="graph-cut", parameters=(1,)))


def assert_chosen(page, number, heading):
    assert page.url.endswith(f"#finding-{number}")
    expect(page.locator(".finding.shown")).to_have_id(f"finding-{number}")
    expect(page.locator("#view")).to_have_value(str(number - 1))
    expect(page.locator("#viewport")).to_contain_text(heading, use_inner_text=heading == "no graph")


def test_the_finding_its_graph_and_the_address_agree(open_page, width):
    page = open_page(three_findings(), width, "#finding-3")
    assert_chosen(page, 3, "graph-cut:")
    page.click(".index a >> nth=1")
    assert_chosen(page, 2, "no graph")
    expect(page.locator("#canvas .node")).to_have_count(0)
    page.click("#modules a")
    assert_chosen(page, 3, "graph-cut:")
    expect(page.locator("#finding-3 h2")).to_be_in_viewport()
    page.select_option("#view", index=0)
    assert_chosen(page, 1, "stale-graph:")
    page.go_back()
    assert_chosen(page, 3, "graph-cut:")
    page.click("#finding-1 h2")
    page.click("header >> text=Plots")
    assert_chosen(page, 1, "stale-graph:")
    page.click("#marks a >> nth=2")
    assert_chosen(page, 3, "graph-cut:")

    page.select_option("#view", label="Last iteration")
    page.reload()
    expect(page.locator("#canvas")).to_contain_text("Iteration 2")
    expect(page.locator(".finding.shown")).to_have_count(0)


def test_the_keyboard_reaches_findings_boxes_and_frames(open_page, width):
    page = open_page(three_findings(), width)
    page.press(".index a >> nth=2", "Enter")
    page.keyboard.press("Tab")
    expect(page.locator("#finding-3 .excerpt").first).to_be_focused()

    page = open_page(report_of(blocks_record(6)), width)
    page.press("#fit", "Tab")
    before = page.locator("#canvas").bounding_box()
    page.keyboard.press("ArrowDown")
    assert page.locator("#canvas").bounding_box()["y"] < before["y"]
    page.keyboard.press("Tab")
    expect(page.locator("#canvas .closable").first).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#canvas .node")).to_have_count(2)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#details")).to_contain_text("Open this module")
    page.keyboard.press("Enter")
    expect(page.locator("#canvas .node")).to_have_count(4)


def test_the_controls_and_the_details_are_on_the_screen(open_page, width):
    page = open_page(stale_report(), width)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.locator(".explorer").scroll_into_view_if_needed()
    for control in ("#zoom-out", "#zoom-in", "#fit"):
        expect(page.locator(control)).to_be_in_viewport(ratio=1)
    page.click("#canvas .failing")
    expect(page.locator("#details pre:has-text('self.lstm')")).to_be_in_viewport(ratio=1)


def test_a_click_keeps_the_search_and_the_details(open_page):
    page = open_page(stale_report())
    page.fill("#search", "head")
    page.click("#canvas .failing")
    expect(page.locator("#search")).to_have_value("head")
    for line in ("#details pre >> nth=0", "#details pre >> nth=1", "#source pre:has-text('self.lstm')"):
        page.click(line)
        expect(page.locator("#details")).to_be_visible()
        expect(page.locator("#canvas .failing.lit.chosen")).to_have_count(1)
    page.keyboard.press("Escape")
    expect(page.locator(".lit, .chosen")).to_have_count(0)


def test_a_wider_font_stays_inside_its_boxes(open_page):
    page = open_page(stale_report())
    page.add_style_tag(content="#canvas text { letter-spacing: 2px }")
    page.select_option("#view", label="Last iteration")
    overhangs = page.locator("#canvas .node").evaluate_all(
        """nodes => nodes.flatMap(node => [...node.querySelectorAll("text")].map(text =>
            text.getBoundingClientRect().right - node.querySelector("path, polygon").getBoundingClientRect().right))"""
    )
    assert max(overhangs) <= 1


def test_a_folded_module_says_whose_bytes_it_counts(open_page):
    page = open_page(report_of(blocks_record(6)))
    page.click("#canvas .closable text:has-text('layers.0 to layers.5')")
    page.click("#canvas .folded")
    expect(page.locator("#details")).to_contain_text("and 5 more like it")
    expect(page.locator("#details")).to_contain_text("2.25 KiB in 6 blocks, 384 B in each")


def test_findings_with_no_graph_leave_the_first_screen_to_the_tables(open_page, width):
    report = stale_report()
    page = open_page(report_of(report.records[0], replace(report.findings[0], excerpt=None)), width)
    assert page.locator(".explorer").bounding_box()["height"] < 100
    page.click("#no-graph a")
    expect(page.locator("#canvas .root")).to_be_in_viewport()
    expect(page.locator("#fit")).to_be_visible()


def test_the_graph_of_a_leak_says_that_it_is_a_snapshot_wherever_it_opens(open_page):
    report = stale_report()
    finding = report.findings[0]
    held = replace(finding.excerpt, annotations=(Annotation("holder", "total", node=0),))
    page = open_page(report_of(report.records[0], replace(finding, excerpt=held)))
    expect(page.locator("#graph-remarks")).to_contain_text("A snapshot")
    expect(page.locator("#graph-remarks")).to_be_in_viewport()
