"""The answer of `gradscope memory` in a terminal and on the page."""

import io

import pytest
from memory.bench import measure

from gradscope.render.memory.terminal import print_advice, print_breakdown

PROGRAM = """
model = nn.Sequential(*(block() for _ in range(4)))
optimizer = torch.optim.Adam(model.parameters())
for step in range(2):
    optimizer.zero_grad()
    model(torch.randn(512, 32)).mean().backward()  # <b>[red]
    optimizer.step()
"""


@pytest.fixture(scope="module")
def breakdown(tmp_path_factory):
    return measure(tmp_path_factory.mktemp("memory"), PROGRAM, patches=True).breakdown


def printed(printer, breakdown):
    file = io.StringIO()
    printer(breakdown, file)
    return file.getvalue()


def test_the_terminal_shows_the_peak_the_lines_and_the_modules(breakdown):
    text = printed(print_breakdown, breakdown)
    assert text.startswith("memory: the peak is ")
    for part in ("in the backward pass of iteration 2", "saved for the backward of `gelu`", "model.*.0 (Linear)"):
        assert part in text


def test_a_patch_comes_with_its_peak_and_its_step_time(breakdown):
    text = printed(print_advice, breakdown)
    for part in ("the peak falls from", "a step takes", "the gradients are unchanged", "# <b>[red]"):
        assert part in text


def test_the_page_opens_on_the_picture(breakdown, open_page, width):
    page = open_page(breakdown.report, width)
    chart = page.locator("#memory svg").bounding_box()
    assert chart["y"] + chart["height"] < 720
    assert page.locator("#memory polygon").count() == 5
    assert page.locator("#memory text.peak").text_content().startswith("peak ")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_row_of_the_page_opens_its_source(breakdown, open_page):
    page = open_page(breakdown.report)
    row = page.locator("#memory details").first
    assert not row.locator("mark").is_visible()
    row.locator("summary").click()
    assert row.locator("mark").inner_text().endswith(".backward()  # <b>[red]")


def test_the_lines_of_a_patch_stand_below_each_other(breakdown, open_page, width):
    page = open_page(breakdown.report, width)
    boxes = [line.bounding_box() for line in page.locator("#memory pre .added").all()]
    assert len(boxes) > 1
    assert len({box["x"] for box in boxes}) == 1
    assert len({box["y"] for box in boxes}) == len(boxes)
