// The gradient norm of each module in each sampled iteration: one pixel of a canvas for each, stretched by CSS.

const HEAT_RAMP = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]]; // viridis

class HeatMap {
  static TALLEST_ROW = 32;
  static LOWEST_ROW = 3;
  static HEIGHT = 440; // unless there are too many modules for it
  static LABEL_HEIGHT = 14;
  static LETTER_WIDTH = 6.7;

  constructor({ iterations, names, rows }) {
    Object.assign(this, { iterations, names, rows, row: 0, column: iterations.length - 1 });
    const powers = rows.flat().filter((norm) => typeof norm === "number" && norm > 0).map(Math.log10);
    this.lowest = powers.length ? Math.floor(powers.reduce((a, b) => Math.min(a, b))) : 0;
    this.highest = Math.max(this.lowest + 1, Math.ceil(powers.reduce((a, b) => Math.max(a, b), this.lowest)));
    this.rowHeight = Math.max(HeatMap.LOWEST_ROW, Math.min(HeatMap.TALLEST_ROW, Math.floor(HeatMap.HEIGHT / rows.length)));
    this.cells = byId("heat-cells");
    this.paint();
    this.label();
    this.cells.onpointermove = this.cells.onpointerdown = (event) => this.onPointer(event);
    this.cells.onkeydown = (event) => this.onKey(event);
    this.pointAt(this.row, this.column);
  }

  colourOf(norm) {
    if (norm === null) return "transparent";
    if (norm === "nan") return "#ef4444";
    if (norm === 0) return "#9ca3af";
    const place = ((Math.log10(norm) - this.lowest) / (this.highest - this.lowest)) * (HEAT_RAMP.length - 1);
    const below = Math.min(Math.floor(place), HEAT_RAMP.length - 2);
    return `rgb(${HEAT_RAMP[below].map((from, channel) => from + (HEAT_RAMP[below + 1][channel] - from) * (place - below))})`;
  }

  paint() {
    const canvas = this.cells.querySelector("canvas");
    Object.assign(canvas, { width: this.iterations.length, height: this.rows.length });
    canvas.style.height = `${this.rows.length * this.rowHeight}px`;
    const context = canvas.getContext("2d");
    this.rows.forEach((row, y) =>
      row.forEach((norm, x) => {
        context.fillStyle = this.colourOf(norm);
        context.fillRect(x, y, 1, 1);
      }),
    );
  }

  label() {
    const longest = this.names.reduce((most, name) => Math.max(most, name.length), 0);
    byId("heat").style.setProperty("--names", `${(longest + 1) * HeatMap.LETTER_WIDTH}px`);
    const every = Math.ceil(HeatMap.LABEL_HEIGHT / this.rowHeight);
    this.names.forEach((name, row) => {
      if (row % every) return;
      const label = element("code", { title: name }, element("bdi", {}, name));
      label.style.top = `${(row + 0.5) * this.rowHeight}px`;
      byId("heat-names").append(label);
    });
    const last = this.iterations.at(-1);
    const spacing = WHOLE_STEPS.find((step) => last / step <= 5);
    for (let tick = spacing; tick <= last; tick += spacing) {
      const label = element("span", {}, numberText(tick));
      const column = this.iterations.findLastIndex((iteration) => iteration <= tick);
      label.style.left = `${(100 * (column + 0.5)) / this.iterations.length}%`;
      byId("heat-ticks").append(label);
    }
    const ramp = element("i", { className: "ramp" });
    ramp.style.background = `linear-gradient(to right, ${HEAT_RAMP.map((stop) => `rgb(${stop})`)})`;
    const key = [element("span", {}, numberText(10 ** this.lowest), ramp, numberText(10 ** this.highest))];
    for (const norm of [0, "nan", null].filter((special) => this.rows.some((row) => row.includes(special)))) {
      const swatch = element("i", {});
      swatch.style.background = this.colourOf(norm);
      key.push(element("span", {}, swatch, this.normText(norm)));
    }
    byId("heat-key").append(...key);
  }

  normText(norm) {
    if (norm === null) return "no gradient";
    return norm === "nan" ? "NaN or inf" : numberText(norm);
  }

  pointAt(row, column) {
    Object.assign(this, { row, column });
    const width = 100 / this.iterations.length;
    Object.assign(byId("heat-cursor").style, { top: `${row * this.rowHeight}px`, height: `${this.rowHeight}px`, left: `${column * width}%`, width: `${width}%` });
    const place = `, iteration ${iterationText(this.iterations[column])}: `;
    byId("heat-readout").replaceChildren(element("code", {}, this.names[row]), place, element("b", {}, this.normText(this.rows[row][column])));
  }

  onPointer(event) {
    const { left, top, width, height } = this.cells.getBoundingClientRect();
    const index = (share, count) => Math.max(0, Math.min(count - 1, Math.floor(share * count)));
    this.pointAt(index((event.clientY - top) / height, this.rows.length), index((event.clientX - left) / width, this.iterations.length));
  }

  onKey(event) {
    const row = movedBy({ ArrowUp: "ArrowLeft", ArrowDown: "ArrowRight" }[event.key], this.row, this.rows.length);
    const column = movedBy(event.key, this.column, this.iterations.length);
    if (row === undefined && column === undefined) return;
    event.preventDefault();
    this.pointAt(row ?? this.row, column ?? this.column);
  }
}

if (data.heat) new HeatMap(data.heat);
