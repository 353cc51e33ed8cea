"""The table of modules, the plots and the heat map of report.html, from traced programs."""

import pytest
from programs import run

from gradscope.record.model import Record
from gradscope.record.training import Sample
from gradscope.render.page.plots import heat_map, marks, plot_data, plots

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect


@pytest.fixture(scope="module")
def trained():
    """Twenty layers and two losses, with a step for every second iteration."""
    return run("""
        model = nn.Sequential(*[nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(10)])
        model[9][0].weight = model[0][0].weight
        opt = sgd(model)
        schedule = torch.optim.lr_scheduler.StepLR(opt, 3, 0.1)
        for step in range(12):
            fit = (model(x) - y).square().mean()
            fit.backward()
            size = model(x).abs().mean()
            size.backward()
            print(f"{fit.item():.4g}")
            if step % 2:
                opt.step(); schedule.step(); opt.zero_grad()
    """)


def column(page, number):
    return page.locator(f"#modules tbody tr:visible td:nth-child({number})")


def test_a_healthy_run_opens_on_a_table_that_sorts_and_filters(open_page, trained, width):
    page = open_page(trained.report, width)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    expect(column(page, 1).nth(3)).to_be_in_viewport()
    page.fill("#modules .filter", "layernorm")
    expect(column(page, 1)).to_have_count(10)
    page.click("#modules th >> text=Gradient norm")
    norms = [float(text) for text in column(page, 2).all_inner_texts()]
    assert norms == sorted(norms, reverse=True)
    page.keyboard.press("Enter")
    assert [float(text) for text in column(page, 2).all_inner_texts()] == sorted(norms)


def test_a_plot_is_read_by_pointer_and_by_keyboard(open_page, trained, width):
    page, losses = open_page(trained.report, width), trained.output.split()
    readout = page.locator("#plot-loss .u-value")
    expect(page.locator("#plot-loss .u-label")).to_have_text(["iteration", "fit", "size"])
    expect(page.locator("#iteration-note")).to_contain_text("6 steps in 12 iterations")
    page.locator("#plot-loss .u-over").hover(position={"x": 2, "y": 20})
    expect(readout.nth(1)).to_have_text(losses[0])
    page.focus("#plot-loss")
    for key in ("End", "ArrowLeft", "ArrowLeft"):
        page.keyboard.press(key)
    expect(readout.first).to_have_text("10 (after step 5)")
    expect(readout.nth(1)).to_have_text(losses[9])

    expect(page.locator("#plot-rate .u-value").last).to_have_text("0.005")
    page.press("#plot-rate", "Home")
    expect(page.locator("#plot-rate .u-value").last).to_have_text("0.05")


def test_the_heat_map_leaves_no_module_out(open_page, trained, width):
    page = open_page(trained.report, width)
    assert len(heat_map(trained.record).rows) == 20
    page.locator("#heat-cells").hover(position={"x": 2, "y": 2})
    expect(page.locator("#heat-readout")).to_contain_text("model.0.0, iteration 1 ")
    page.focus("#heat-cells")
    for key in ("ArrowDown", "End"):
        page.keyboard.press(key)
    (row,) = page.locator("#modules tr:has(code:text-is('model.0.1')) td:nth-child(2)").all_inner_texts()
    expect(page.locator("#heat-readout")).to_have_text(f"model.0.1, iteration 12 (after step 6): {row}")


def test_the_search_finds_classes_and_tied_weights(open_page, trained):
    page = open_page(trained.report)
    page.fill("#search", "Linear")
    expect(page.locator("#canvas .node.lit").first).to_contain_text("Addmm")
    page.fill("#search", "model.9.0.weight")
    expect(page.locator("#canvas .node.lit").first).to_contain_text("Addmm")


def test_a_verdict_above_weights_that_never_moved_is_not_green(open_page):
    report = run("""
        model = mlp(); opt = torch.optim.SGD(model.parameters(), lr=1e-30)
        for _ in range(2):
            opt.zero_grad(); model(x).square().mean().backward(); opt.step()
    """).report
    page = open_page(report)
    expect(page.locator("h1.healthy")).to_have_count(0)
    expect(page.locator("#modules tr:has-text('not moved')")).to_have_count(2)


def test_a_spike_that_thinning_dropped_is_put_back():
    report = run("""
        weight = nn.Parameter(torch.ones(1))
        for step in range(1, 421):
            weight.grad = None
            (weight * (100 if step == 210 else 1)).sum().backward()
    """).report
    assert 210 not in {sample.iteration for sample in report.records[0].samples}
    (curve,) = plots(report.records[0])[0].curves.values()
    assert curve[210] == 100
    assert [(mark.iteration, mark.label) for mark in marks(report)] == [(210, "spike")]


def test_what_is_not_finite_is_marked_and_a_wide_range_is_logarithmic():
    record = Record(samples=[Sample(1, loss=1e-30), Sample(2, loss=None), Sample(3, loss=1.0)])
    data = plot_data(plots(record)[0])
    assert data["logarithmic"]
    assert data["curves"] == [{"label": "loss", "values": [1e-30, None, 1.0], "nonfinite": [2]}]
