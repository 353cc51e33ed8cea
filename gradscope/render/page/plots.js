// Draws the curves with uPlot. Its legend is the readout, for the pointer and for the arrow keys.

const CURVE_COLOURS = ["blue", "amber", "green", "purple", "teal", "red", "muted", "ink"];
const CURVE_DASHES = [[], [7, 3], [2, 3], [9, 3, 2, 3]];
const MARK_COLOURS = { error: "red", warning: "amber", note: "teal", spike: "purple" };
const WHOLE_STEPS = [...Array(10).keys()].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
const PLOT_HEIGHT = 132;

class CurvePlot {
  constructor(plot) {
    this.plot = plot;
    this.frame = byId(`plot-${plot.id}`);
    this.position = plot.iterations.length - 1;
    // uPlot's own logarithmic scale ends near 1e-22, and vanishing gradients do not.
    const placed = (value) => (plot.logarithmic && value !== null ? Math.log10(value) : value);
    const columns = plot.curves.map((curve) => curve.values.map(placed));
    this.chart = new uPlot(this.options(), [plot.iterations, ...columns], this.frame);
    this.frame.querySelector(".u-legend").role = "status";
    this.frame.onkeydown = (event) => this.onKey(event);
    new ResizeObserver(() => this.resize()).observe(this.frame);
    window.addEventListener("themechange", () => this.chart.redraw(false, true));
  }

  options() {
    const { plot } = this;
    const axis = { stroke: () => colour("muted"), grid: { stroke: () => colour("line"), width: 1 }, ticks: { show: false }, font: "11px system-ui, sans-serif" };
    const across = { ...axis, size: 24, incrs: WHOLE_STEPS, values: (_, ticks) => ticks.map((tick) => numberText(tick)) };
    const up = { ...axis, size: 56, space: 20, values: (_, ticks) => ticks.map((tick) => this.tickText(tick)) };
    if (plot.logarithmic) up.incrs = WHOLE_STEPS;
    const shown = [...plot.iterations, ...data.marks.map((mark) => mark.iteration)];
    const [first, last] = [Math.min(...shown), Math.max(...shown)];
    // With no pointer over the plot, the readout gives the last iteration.
    const at = (index) => index ?? plot.iterations.length - 1;
    return {
      width: this.frame.clientWidth,
      height: PLOT_HEIGHT,
      padding: [16, 14, 0, 0],
      cursor: { y: false, drag: { x: false, y: false } },
      scales: {
        x: { time: false, range: first < last ? [first, last] : [first - 1, last + 1] },
        y: plot.fromZero ? { range: (_, __, highest) => uPlot.rangeNum(0, highest || 1, 0.1, true) } : {},
      },
      axes: [across, up],
      series: [
        { label: "iteration", value: (_, __, ___, index) => iterationText(plot.iterations[at(index)]) },
        ...plot.curves.map((curve, number) => ({
          label: curve.label,
          stroke: () => colour(CURVE_COLOURS[number]),
          dash: CURVE_DASHES[number % CURVE_DASHES.length],
          width: 1.5,
          spanGaps: true,
          points: { show: curve.values.filter((value) => value !== null).length <= 12 && !plot.stepped, size: 5 },
          paths: plot.stepped ? uPlot.paths.stepped({ align: 1 }) : undefined,
          value: (_, __, ___, index) => this.valueText(curve, at(index)),
        })),
      ],
      hooks: { draw: [(chart) => this.drawMarks(chart)] },
    };
  }

  tickText(tick) {
    return numberText(this.plot.logarithmic ? 10 ** tick : tick);
  }

  valueText(curve, index) {
    if (curve.nonfinite.includes(this.plot.iterations[index])) return "NaN or inf";
    const value = this.plot.stepped ? curve.values.slice(0, index + 1).findLast((known) => known !== null) : curve.values[index];
    return typeof value === "number" ? numberText(value) : "–";
  }

  drawMarks(chart) {
    const { ctx, bbox } = chart;
    const ratio = uPlot.pxRatio;
    ctx.save();
    Object.assign(ctx, { font: `bold ${11 * ratio}px system-ui, sans-serif`, textAlign: "center", textBaseline: "bottom", lineWidth: ratio });
    ctx.setLineDash([3 * ratio, 3 * ratio]);
    const labelled = new Set();
    for (const mark of data.marks) {
      const x = chart.valToPos(mark.iteration, "x", true);
      ctx.strokeStyle = ctx.fillStyle = colour(MARK_COLOURS[mark.tone]);
      ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
      const together = data.marks.filter((other) => other.iteration === mark.iteration).map((other) => other.label);
      if (!labelled.has(mark.iteration)) ctx.fillText(together.join(", "), x, bbox.top - ratio);
      labelled.add(mark.iteration);
    }
    Object.assign(ctx, { fillStyle: colour("red"), textBaseline: "top" });
    for (const iteration of this.plot.curves.flatMap((curve) => curve.nonfinite)) {
      ctx.fillText("✕", chart.valToPos(iteration, "x", true), bbox.top);
    }
    ctx.restore();
  }

  resize() {
    if (this.frame.clientWidth !== this.chart.width) this.chart.setSize({ width: this.frame.clientWidth, height: PLOT_HEIGHT });
  }

  onKey(event) {
    const position = movedBy(event.key, this.chart.cursor.idx ?? this.position, this.plot.iterations.length);
    if (position === undefined) return;
    event.preventDefault();
    this.position = position;
    this.chart.setCursor({ left: this.chart.valToPos(this.plot.iterations[position], "x"), top: 1 });
  }
}

for (const plot of data.plots) new CurvePlot(plot);
