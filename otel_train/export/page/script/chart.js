// One chart, with its values on hover, its log scale and the drag that zooms.

import { html, patch, svg, swatch } from "./dom.js";
import { bytes, isNumber, number } from "./format.js";
import { REACH, bandPath, linePath, pointAt } from "./paths.js";
import { axisTicks, scaleOf, valueExtent, valueTicks } from "./scales.js";

const [LEFT, RIGHT_MARGIN, TOP, BOTTOM] = [62, 8, 18, 158];
const PIXELS_PER_TICK = 60;
const PIXELS_PER_LETTER = 6.5;
const MOST_TOOLTIP_ROWS = 10;
let chartCount = 0;

/** @type {(attributes: Record<string, string>, pixels: Extent) => SVGElement} */
const column = (attributes, [start, end]) => svg("rect", { ...attributes, x: start, width: end - start, y: TOP, height: BOTTOM - TOP });

/**
 * Writes labels above the plot, and leaves out those that would overlap an earlier one.
 * @type {(labels: {x: number, text: string, style: string}[], right: number) => SVGElement[]}
 */
function labelsAbove(labels, right) {
  /** @type {Extent[]} */
  const taken = [];
  return labels.flatMap(({ x, text, style }) => {
    const width = text.length * PIXELS_PER_LETTER;
    const start = Math.max(Math.min(x, right - width), LEFT);
    if (taken.some(([from, to]) => start < to + 4 && start + width + 4 > from)) return [];
    taken.push([start, start + width]);
    return svg("text", { class: style, x: start, y: TOP - 5 }, text);
  });
}

export class Chart {
  #title = html("span");
  #logButton = html("button", { "aria-pressed": false, title: "Logarithmic scale" }, "Log");
  #drawing = svg("g");
  #overlay = svg("g");
  #canvas = svg("svg", { role: "img" }, this.#drawing, this.#overlay);
  #tooltip = html("div", { class: "tooltip", role: "tooltip", hidden: "" });
  element = html("figure", {}, html("figcaption", {}, this.#title, this.#logButton), this.#canvas, this.#tooltip);

  #clip = `clip-${chartCount++}`;
  #isLog = false;
  #right = 0;
  /** @type {{plot: Plot, frame: Frame} | null} */
  #content = null;
  /** @type {{x: Scale, y: Scale} | null} */
  #scales = null;
  /** @type {[number, number] | null} */
  #pointer = null;
  /** @type {number | null} */
  #dragStart = null;

  /** @param {(extent: Extent | null) => void} zoom */
  constructor(zoom) {
    this.#logButton.addEventListener("click", () => {
      this.#isLog = !this.#isLog;
      this.#logButton.setAttribute("aria-pressed", String(this.#isLog));
      this.#draw();
    });
    const canvas = this.#canvas;
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      this.#dragStart = this.#follow(event);
    });
    canvas.addEventListener("pointermove", (event) => this.#follow(event));
    canvas.addEventListener("pointerup", (event) => {
      const from = this.#dragStart;
      this.#dragStart = null;
      const to = this.#follow(event);
      if (from === null || !this.#content || Math.abs(to - from) <= REACH) return;
      const valueAt = scaleOf([LEFT, this.#right], this.#content.frame.extent);
      zoom([valueAt(Math.min(from, to)), valueAt(Math.max(from, to))]);
    });
    // A finger leaves as soon as it is lifted, and its values should stay to be read.
    canvas.addEventListener("pointerleave", (event) => event.pointerType === "touch" || this.#forgetPointer());
    canvas.addEventListener("pointercancel", () => this.#forgetPointer());
    canvas.addEventListener("dblclick", () => zoom(null));
    new ResizeObserver(() => this.#draw()).observe(this.element);
  }

  /** @param {Plot} plot @param {Frame} frame */
  show(plot, frame) {
    this.#content = { plot, frame };
    patch(this.#title, plot.title);
    this.#canvas.setAttribute("aria-label", plot.title);
    this.#draw();
  }

  #draw() {
    const right = (this.#right = this.element.clientWidth - RIGHT_MARGIN);
    if (!this.#content || right <= LEFT) return;
    const { plot, frame } = this.#content;
    const { extent } = frame;
    const values = valueExtent(plot, extent, this.#isLog);
    const [x, y] = [scaleOf(extent, [LEFT, right]), scaleOf(values ?? [1, 2], [BOTTOM, TOP], this.#isLog)];
    this.#scales = { x, y };

    const levels = (values ? valueTicks(values, plot.unit, this.#isLog) : []).flatMap(({ value, text }) => [
      svg("line", { class: "level", x1: LEFT, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { class: "y", x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, text),
    ]);
    const ticks = axisTicks(extent, frame.axis, (right - LEFT) / PIXELS_PER_TICK).map(({ value, text }) => {
      const middle = Math.min(x(value), right + RIGHT_MARGIN - (text.length * PIXELS_PER_LETTER) / 2);
      return svg("text", { class: "x", x: middle, y: BOTTOM + 16, "text-anchor": "middle" }, text);
    });
    const incidents = frame.incidents.filter((one) => one.extent[1] >= extent[0] && one.extent[0] <= extent[1]);
    const marked = plot.nonfinite.filter((mark) => mark.x >= extent[0] && mark.x <= extent[1]);
    const marks = [...new Set(marked.map((mark) => Math.round(x(mark.x))))];
    const labels = [
      ...marks.slice(0, 1).map((left) => ({ x: left, text: "NaN or Inf", style: "nonfinite-label" })),
      ...incidents.map((one) => ({ x: x(one.extent[0]), text: one.label, style: "incident-label" })),
    ];
    const clipped = svg(
      "g",
      { "clip-path": `url(#${this.#clip})` },
      ...incidents.flatMap(({ extent: [start, end] }) => [
        end > start && column({ class: "incident" }, [x(start), x(end)]),
        svg("path", { class: "onset", d: `M${x(start)} ${TOP}V${BOTTOM}` }),
      ]),
      marks.length > 0 && svg("path", { class: "nonfinite", d: marks.map((left) => `M${left} ${TOP}V${BOTTOM}`).join("") }),
      ...plot.bands.map((band) => svg("path", { class: "band", fill: band.low.colour, stroke: band.low.colour, d: bandPath(band, extent, x, y) })),
      ...plot.traces.map((trace) =>
        svg("path", { class: trace.isEdge ? "curve edge" : "curve", stroke: trace.colour, d: linePath(trace, extent, x, y) }),
      ),
    );
    const nothing = this.#isLog ? "No values above 0 here" : "No values here";
    this.#drawing.replaceChildren(
      svg("clipPath", { id: this.#clip }, svg("rect", { x: LEFT - 3, y: TOP - 3, width: right - LEFT + 6, height: BOTTOM - TOP + 6 })),
      svg("line", { class: "level", x1: LEFT, x2: right, y1: BOTTOM, y2: BOTTOM }),
      ...levels,
      ...ticks,
      clipped,
      ...labelsAbove(labels, right),
      values ? "" : svg("text", { x: (LEFT + right) / 2, y: (TOP + BOTTOM) / 2, "text-anchor": "middle" }, nothing),
    );
    this.#drawPointer();
  }

  /** Notes where the pointer is, and returns its place along the axis in pixels. @param {PointerEvent} event */
  #follow(event) {
    const box = this.#canvas.getBoundingClientRect();
    const left = Math.min(Math.max(event.clientX - box.left, LEFT), this.#right);
    this.#pointer = [left, event.clientY - box.top];
    this.#drawPointer();
    return left;
  }

  #forgetPointer() {
    this.#pointer = this.#dragStart = null;
    this.#drawPointer();
  }

  #drawPointer() {
    const [pointer, tooltip] = [this.#pointer, this.#tooltip];
    this.#overlay.replaceChildren();
    tooltip.hidden = !pointer;
    if (!pointer || !this.#content || !this.#scales) return;
    const [{ plot }, { x, y }, [left]] = [this.#content, this.#scales, pointer];

    this.#overlay.append(svg("path", { class: "cursor", d: `M${left} ${TOP}V${BOTTOM}` }));
    const from = this.#dragStart;
    if (from !== null) this.#overlay.append(column({ class: "brush" }, [Math.min(from, left), Math.max(from, left)]));
    const marks = plot.nonfinite.filter((mark) => Math.abs(x(mark.x) - left) <= REACH);
    const rows = marks.slice(0, 3).map((mark) => html("div", { class: "bad" }, mark.text));
    for (const trace of plot.traces) {
      const index = pointAt(trace, pointer, x, y);
      if (index === null) continue;
      const value = trace.value[index];
      const [cx, cy] = [x(trace.x[index]), y(value)];
      if (isNumber(cy)) this.#overlay.append(svg("circle", { cx, cy, r: 3, fill: trace.colour }));
      const text = plot.unit === "bytes" && isNumber(value) ? bytes(value) : number(value, 5);
      const origin = html("span", { class: "quiet" }, ` ${trace.origin(index)}`);
      rows.push(html("div", {}, swatch(trace.colour), `${trace.label}: `, html("b", {}, text), origin));
    }
    const leftOut = rows.splice(MOST_TOOLTIP_ROWS).length;
    tooltip.replaceChildren(...rows, leftOut ? `and ${leftOut} more` : rows.length ? "" : "No value here");
    const box = this.element.getBoundingClientRect();
    tooltip.style.left = "0";
    tooltip.style.left = `${Math.max(Math.min(left - tooltip.offsetWidth / 2, box.width - tooltip.offsetWidth), 0)}px`;
    tooltip.classList.toggle("above", box.bottom + tooltip.offsetHeight > innerHeight);
  }
}
