// Shows one graph, and links its boxes with the source lines.

const { views, lines } = data;

function sourceLine(id) {
  const { number, text } = lines[id];
  const row = element("pre", { tabIndex: 0 }, element("span", { className: "lineno" }, number), text.trimStart());
  row.dataset.line = id;
  return row;
}

/** Squeezes text that the browser's font makes wider than Graphviz measured, so that it stays in its place. */
function fitTexts(node) {
  const outline = node.querySelector("path, polygon")?.getBBox();
  const texts = all("text", node);
  const at = (text, name) => Number(text.getAttribute(name));
  return texts.flatMap((text) => {
    const start = at(text, "x");
    const beside = texts.filter((other) => Math.abs(at(other, "y") - at(text, "y")) < 3 && at(other, "x") > start);
    const room = Math.min(outline ? outline.x + outline.width - 4 : Infinity, ...beside.map((other) => at(other, "x"))) - start;
    return room > 0 && text.getComputedTextLength() > room ? [[text, room]] : [];
  });
}

class Explorer {
  constructor() {
    Object.assign(this, { canvas: byId("canvas"), view: null, box: null, line: null });
    this.viewport = new Viewport(byId("viewport"), this.canvas);
    byId("whole").onclick = () => this.showFinding(this.view.finding);
    byId("zoom-in").onclick = () => this.viewport.zoom(Viewport.ZOOM_STEP);
    byId("zoom-out").onclick = () => this.viewport.zoom(1 / Viewport.ZOOM_STEP);
    byId("fit").onclick = () => this.viewport.fit();
    byId("search").oninput = () => this.chooseLine(null);
    byId("viewport").onclick = (event) => this.onGraphClick(event);
    byId("viewport").ondblclick = (event) => this.open(this.boxAt(event)?.opens);
    this.canvas.onkeydown = (event) => this.onGraphKey(event);
    this.canvas.addEventListener("focusin", ({ target }) => target.matches(":focus-visible") && this.viewport.reveal(target));
    document.addEventListener("keydown", (event) => event.key === "Escape" && this.clear());
  }

  showFinding(finding) {
    this.show(views.find((view) => view.finding === finding) ?? { finding, module: null, svg: "", focus: null, boxes: [], groups: [] });
  }

  show(view) {
    Object.assign(this, { view, line: null });
    this.canvas.innerHTML = view.svg;
    byId("no-graph").hidden = Boolean(view.svg);
    // The picture has them too, at an edge that a large one opens without.
    Object.assign(byId("graph-remarks"), { textContent: view.remarks ?? "", hidden: !view.remarks });
    byId("whole").hidden = view.module === null;
    view.groups.forEach((group, index) => {
      if (!group || !this.moduleView(group.around)) return;
      byId(`g${index}`).classList.add("closable");
      Object.assign(byId(`g${index}`), { tabIndex: 0, role: "button", ariaLabel: `Close ${group.module}` });
    });
    view.boxes.forEach((box, index) => Object.assign(byId(`b${index}`), { tabIndex: 0, role: "button", ariaLabel: box.title }));
    for (const [text, room] of all(".node", this.canvas).flatMap(fitTexts)) {
      text.setAttribute("textLength", room);
      text.setAttribute("lengthAdjust", "spacingAndGlyphs");
    }
    this.listSource();
    this.chooseBox(null);
    this.viewport.fitReadably();
    if (view.focus !== null) this.viewport.reveal(byId(`b${view.focus}`));
    this.lightBoxes();
  }

  moduleView(module) {
    return views.find((view) => typeof module === "string" && view.module === module);
  }

  open(module) {
    const view = this.moduleView(module);
    if (!view) return;
    this.show(view);
    const frame = byId(`g${view.groups.findIndex((group) => group?.module === module)}`);
    if (frame) this.viewport.reveal(frame);
    byId("viewport").focus({ preventScroll: true });
  }

  listSource() {
    const ids = [...new Set(this.view.boxes.flatMap((box) => box.lines))];
    ids.sort((a, b) => lines[a].file.localeCompare(lines[b].file) || lines[a].number - lines[b].number);
    const heading = (id) => [lines[id].file, lines[id].function].filter(Boolean).join(" · ");
    const rows = ids.flatMap((id, index) =>
      index && heading(ids[index - 1]) === heading(id) ? [sourceLine(id)] : [element("h3", {}, heading(id)), sourceLine(id)],
    );
    byId("source-lines").replaceChildren(...rows);
    byId("source").hidden = !ids.length;
  }

  clear() {
    byId("search").value = "";
    this.chooseBox(null);
    this.chooseLine(null);
  }

  /** Lights the boxes of the chosen line, or else those that the search finds. A second click lets a line go. */
  chooseLine(id) {
    this.line = id === this.line ? null : id;
    this.lightLines();
    this.lightBoxes();
  }

  lightBoxes() {
    const query = byId("search").value.trim().toLowerCase();
    const isFiltered = this.line !== null || query !== "";
    const matches = (box) => (this.line === null ? box.words.includes(query) : box.lines.includes(this.line));
    this.view.boxes.forEach((box, index) => byId(`b${index}`).classList.toggle("lit", isFiltered && matches(box)));
    const lit = all(".node.lit", this.canvas);
    this.canvas.classList.toggle("filtered", lit.length > 0);
    byId("matches").textContent = isFiltered ? `${lit.length} ${lit.length === 1 ? "box" : "boxes"}` : "";
    if (lit.length && !lit.some((node) => node.classList.contains("chosen"))) this.viewport.reveal(lit[0]);
  }

  lightLines() {
    const wanted = this.line ?? this.box?.stack.at(-1);
    for (const row of all("[data-line]")) row.classList.toggle("lit", Number(row.dataset.line) === wanted);
  }

  chooseBox(box) {
    this.box = box;
    this.view.boxes.forEach((other, index) => byId(`b${index}`).classList.toggle("chosen", other === box));
    byId("details").replaceChildren(...(box ? this.detailsOf(box) : []));
    byId("details").hidden = !box;
    this.lightLines();
  }

  detailsOf(box) {
    const close = element("button", { className: "close", ariaLabel: "Close the details", onclick: () => this.chooseBox(null) }, "✕");
    const [own, ...callers] = box.stack.map((id) => element("div", {}, element("h3", {}, lines[id].file), sourceLine(id))).reverse();
    const parts = [element("h2", {}, box.title, close), own ?? ""];
    if (this.moduleView(box.opens)) {
      parts.push(element("button", { onclick: () => this.open(box.opens) }, "Open this module"));
    } else if (box.opens) {
      parts.push(element("code", {}, `gradscope graph --expand ${box.opens}`));
    }
    parts.push(element("dl", {}, ...box.facts.flatMap(([topic, text]) => [element("dt", {}, topic), element("dd", {}, text)])));
    return callers.length ? [...parts, element("b", {}, "Called from"), ...callers] : parts;
  }

  boxAt(event) {
    return this.view.boxes[event.target.closest(".node")?.id.slice(1)];
  }

  onGraphClick(event) {
    const box = this.boxAt(event);
    const frame = event.target.closest(".closable");
    if (this.line !== null) this.chooseLine(null);
    this.chooseBox(box ?? null);
    if (frame && event.detail < 2) this.open(this.view.groups[frame.id.slice(1)].around);
  }

  /** Enter chooses a box or closes a frame. On a chosen module it opens that. */
  onGraphKey(event) {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    if (this.box && this.box === this.boxAt(event)) this.open(this.box.opens);
    else this.onGraphClick(event);
  }
}
