/** Pans and zooms `canvas` inside `frame`. */
class Viewport {
  static MARGIN = 12;
  static READABLE_SCALE = 0.85;
  static LEAST_READABLE_SCALE = 0.72;
  static ZOOM_STEP = 1.3;
  static KEY_STEP = 60;
  static DRAG_THRESHOLD = 4;

  constructor(frame, canvas) {
    Object.assign(this, { frame, canvas, x: 0, y: 0, scale: 1, dragged: false });
    frame.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    frame.addEventListener("pointerdown", (event) => this.startDrag(event));
    frame.addEventListener("keydown", (event) => this.onKey(event));
    // The click that ends a drag chooses nothing.
    frame.addEventListener("click", (event) => this.dragged && event.stopImmediatePropagation(), true);
  }

  moveTo(x, y, scale = this.scale) {
    Object.assign(this, { x, y, scale });
    this.canvas.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
  }

  zoom(factor, aroundX = this.frame.clientWidth / 2, aroundY = this.frame.clientHeight / 2) {
    const scale = Math.min(4, Math.max(0.02, this.scale * factor));
    const change = scale / this.scale;
    this.moveTo(aroundX - (aroundX - this.x) * change, aroundY - (aroundY - this.y) * change, scale);
  }

  /** Shows the whole picture, or its top where that would need a scale below `leastScale`. */
  fit(leastScale = 0) {
    const { clientWidth, clientHeight } = this.frame;
    const { offsetWidth, offsetHeight } = this.canvas;
    const room = 2 * Viewport.MARGIN;
    const whole = Math.min(1, (clientWidth - room) / (offsetWidth || 1), (clientHeight - room) / (offsetHeight || 1));
    const scale = Math.max(leastScale, whole);
    const top = Math.max(Viewport.MARGIN, (clientHeight - offsetHeight * scale) / 2);
    this.moveTo(Math.max(0, (clientWidth - offsetWidth * scale) / 2), top, scale);
  }

  /** Fits the width rather than the height, since a tall picture shown whole cannot be read. */
  fitReadably() {
    const across = (this.frame.clientWidth - 2 * Viewport.MARGIN) / this.canvas.offsetWidth;
    this.fit(Math.max(Viewport.LEAST_READABLE_SCALE, Math.min(Viewport.READABLE_SCALE, across)));
  }

  /** Centres `element`, unless it is in full view, as far as the picture's edges allow. */
  reveal(element) {
    const outer = this.frame.getBoundingClientRect();
    const inner = element.getBoundingClientRect();
    const across = inner.left >= outer.left && inner.right <= outer.right;
    const down = inner.top >= outer.top && inner.bottom <= outer.bottom;
    const dx = across ? 0 : (outer.left + outer.right - inner.left - inner.right) / 2;
    const dy = down ? 0 : (outer.top + outer.bottom - inner.top - inner.bottom) / 2;
    const { width, height } = this.canvas.getBoundingClientRect();
    const bounded = (start, spare) => (spare > 0 ? spare / 2 : Math.max(spare, Math.min(0, start)));
    this.moveTo(dx ? bounded(this.x + dx, outer.width - width) : this.x, dy ? bounded(this.y + dy, outer.height - height) : this.y);
  }

  onKey(event) {
    const direction = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] }[event.key];
    const power = { "+": 1, "=": 1, "-": -1 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !(direction || power)) return;
    event.preventDefault();
    if (power) this.zoom(Viewport.ZOOM_STEP ** power);
    else this.moveTo(this.x + direction[0] * Viewport.KEY_STEP, this.y + direction[1] * Viewport.KEY_STEP);
  }

  onWheel(event) {
    event.preventDefault();
    const { left, top } = this.frame.getBoundingClientRect();
    const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? event.deltaY : event.deltaY * 16;
    this.zoom(Math.exp(-pixels / 500), event.clientX - left, event.clientY - top);
  }

  startDrag(start) {
    this.dragged = false;
    const { x, y } = this;
    const drag = new AbortController();
    const move = (event) => {
      const [dx, dy] = [event.clientX - start.clientX, event.clientY - start.clientY];
      this.dragged ||= Math.hypot(dx, dy) > Viewport.DRAG_THRESHOLD;
      if (this.dragged) this.moveTo(x + dx, y + dy);
    };
    window.addEventListener("pointermove", move, { signal: drag.signal });
    for (const end of ["pointerup", "pointercancel"]) {
      window.addEventListener(end, () => drag.abort(), { signal: drag.signal });
    }
  }
}
