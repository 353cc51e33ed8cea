// Links the graph, the source lines and the findings. Users' text enters the page as text nodes only.

const { views, lines } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function sourceLine(id) {
  const { number, text } = lines[id];
  const row = element("pre", { tabIndex: 0 }, element("span", { className: "lineno" }, number), text.trimStart());
  row.dataset.line = id;
  return row;
}

class Explorer {
  constructor() {
    this.canvas = byId("canvas");
    this.viewport = new Viewport(byId("viewport"), this.canvas);
    byId("view").onchange = (event) => this.show(views[event.target.value]);
    byId("whole").onclick = () => this.show(views[byId("view").value]);
    byId("zoom-in").onclick = () => this.viewport.zoom(1.3);
    byId("zoom-out").onclick = () => this.viewport.zoom(1 / 1.3);
    byId("fit").onclick = () => this.viewport.fit();
    byId("search").oninput = (event) => this.search(event.target.value);
    byId("viewport").onclick = (event) => this.onGraphClick(event);
    byId("viewport").ondblclick = (event) => this.open(this.boxAt(event)?.opens);
    document.querySelector(".side").onclick = (event) => this.onSideClick(event.target);
    document.onkeydown = (event) => this.onKey(event);
    window.onhashchange = () => this.showFinding(document.querySelector(".finding:target"));
    this.show(views[0]);
  }

  show(view) {
    this.view = view;
    this.canvas.innerHTML = view.svg;
    view.groups.forEach((group, index) => {
      if (group && this.moduleView(group.around)) byId(`g${index}`).classList.add("closable");
    });
    byId("view").value = views.findIndex((other) => other.finding === view.finding);
    byId("whole").hidden = view.module === null;
    for (const card of all("[data-finding]")) card.classList.toggle("shown", Number(card.dataset.finding) === view.finding);
    this.listSource();
    this.clear();
    this.viewport.fit(Viewport.LEAST_READABLE_SCALE);
    if (view.focus !== null) this.viewport.reveal(byId(`b${view.focus}`));
  }

  showFinding(card) {
    const view = card && views.find((other) => other.finding === Number(card.dataset.finding));
    if (view && view !== this.view) this.show(view);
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

  clear(keepSearch = false) {
    for (const marked of all(".lit, .chosen")) marked.classList.remove("lit", "chosen");
    this.canvas.classList.remove("filtered");
    byId("details").hidden = true;
    byId("matches").textContent = "";
    if (!keepSearch) byId("search").value = "";
  }

  lightBoxes(matches) {
    const lit = this.view.boxes.flatMap((box, index) => (matches(box) ? [byId(`b${index}`)] : []));
    for (const box of lit) box.classList.add("lit");
    this.canvas.classList.toggle("filtered", lit.length > 0);
    byId("matches").textContent = `${lit.length} ${lit.length === 1 ? "box" : "boxes"}`;
    if (lit.length) this.viewport.reveal(lit[0]);
  }

  lightLine(id) {
    for (const row of all(`.cards [data-line="${id}"]`)) row.classList.add("lit");
  }

  search(text) {
    this.clear(true);
    const query = text.trim().toLowerCase();
    if (query) this.lightBoxes((box) => box.words.includes(query));
  }

  choose(box) {
    byId(`b${this.view.boxes.indexOf(box)}`).classList.add("chosen");
    const parts = [element("h2", {}, box.title)];
    if (this.moduleView(box.opens)) {
      parts.push(element("button", { onclick: () => this.open(box.opens) }, "Open this module"));
    } else if (box.opens) {
      parts.push(element("code", {}, `gradscope graph --expand ${box.opens}`));
    }
    const facts = box.facts.flatMap(([topic, text]) => [element("dt", {}, topic), element("dd", {}, text)]);
    parts.push(element("dl", {}, ...facts));
    if (box.stack.length) {
      const frames = box.stack.map((id) => element("div", {}, element("h3", {}, lines[id].file), sourceLine(id)));
      parts.push(element("b", {}, "Call stack, innermost last"), ...frames);
      this.lightLine(box.stack.at(-1));
    }
    byId("details").replaceChildren(...parts);
    byId("details").hidden = false;
  }

  boxAt(event) {
    return this.view.boxes[event.target.closest(".node")?.id.slice(1)];
  }

  onGraphClick(event) {
    const box = this.boxAt(event);
    const frame = event.target.closest(".closable");
    this.clear();
    if (box) this.choose(box);
    else if (frame && event.detail < 2) this.open(this.view.groups[frame.id.slice(1)].around);
  }

  onSideClick(target) {
    this.showFinding(target.closest("[data-finding]"));
    const row = target.closest("[data-line]");
    if (!row) return;
    const wasLit = row.classList.contains("lit");
    this.clear();
    if (wasLit) return;
    this.lightLine(row.dataset.line);
    this.lightBoxes((box) => box.lines.includes(Number(row.dataset.line)));
  }

  onKey(event) {
    if (event.key === "Escape") this.clear();
    if (event.key === "Enter" && event.target.dataset.line) this.onSideClick(event.target);
  }
}

const theme = document.documentElement.classList;
theme.toggle("dark", matchMedia("(prefers-color-scheme: dark)").matches);
byId("theme").onclick = () => theme.toggle("dark");
if (views.length) new Explorer();
