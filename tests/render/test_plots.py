import re

from gradscope.record.training import Sample
from gradscope.render.page.plots import BOTTOM, LEFT, RIGHT, TOP, plots

from .builders import finding_with


def points(series):
    return [(float(x), float(y)) for x, y in re.findall(r"L([\d.]+) ([\d.]+)", series.path)]


def test_a_leak_is_a_ramp_with_its_finding_marked():
    samples = [Sample(iteration, live_nodes=10 * iteration) for iteration in range(10_001)]
    live = plots(samples, [finding_with(iteration=5000)])[0]
    ramp = points(live.series[0])
    assert (ramp[0], ramp[-1]) == ((LEFT, BOTTOM), (RIGHT, TOP))
    assert len(ramp) < 300
    assert live.caption == "0 → 100,000"
    assert live.markers[0][:2] == ((LEFT + RIGHT) / 2, 1)


def test_thinning_keeps_a_spike():
    samples = [Sample(iteration, loss=100.0 if iteration == 1234 else 1.0) for iteration in range(5000)]
    (loss,) = (plot for plot in plots(samples, []) if plot.title == "Loss")
    assert [y for _, y in points(loss.series[0])].count(TOP) == 1


def test_gradient_norms_span_their_range_and_show_what_is_not_finite():
    norms = {f"layer{index}": 10.0**-index for index in range(40)} | {"dead": 0.0}
    plot = plots([Sample(1, gradient_norms=norms), Sample(2, gradient_norms=norms | {"layer7": None})], [])[-1]
    assert (plot.series[0].name, plot.series[-1].name) == ("layer7", "dead")
    assert plot.gaps == [RIGHT]
    assert all(TOP <= y <= BOTTOM for series in plot.series for _, y in points(series))
