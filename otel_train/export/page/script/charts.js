// The charts of one or several runs. They share their axis, their zoom and their legend.

import { Chart } from "./chart.js";
import { arrange, html, onClick, patch, swatch } from "./dom.js";
import { fullExtent, incidentsOf, legendOf, plotsOf } from "./plots.js";

export class ChartGroup {
  #controls = html("div", { class: "controls" });
  #figures = html("div", { class: "figures" });
  element = html("div", { class: "charts", hidden: "" }, this.#controls, this.#figures);

  /** @type {Map<string, Chart>} */
  #charts = new Map();
  /** @type {RunReport} */
  #report = { time: 0, runs: [] };
  /** @type {Axis | null} */
  #chosenAxis = null;
  /** @type {Extent | null} */
  #zoom = null;

  constructor() {
    onClick(this.#controls, "data-axis", (axis) => {
      this.#chosenAxis = /** @type {Axis} */ (axis);
      this.#zoomTo(null);
    });
    onClick(this.#controls, "data-reset", () => this.#zoomTo(null));
  }

  /** @param {RunReport} report */
  show(report) {
    const { runs, time } = (this.#report = report);
    const axis = this.#axis();
    const [plots, incidents] = [plotsOf(runs, axis), incidentsOf(runs, axis, time)];
    const frame = { axis, incidents, extent: this.#zoom ?? fullExtent([...plots.values()], incidents, axis) };
    this.element.hidden = !plots.size;

    /** @type {[Axis, string][]} */
    const axes = [["step", "By step"], runs.length > 1 ? ["elapsed", "By time since start"] : ["time", "By time"]];
    patch(
      this.#controls,
      ...axes.map(([one, label]) => html("button", { "data-axis": one, "aria-pressed": one === axis }, label)),
      html("div", { class: "legend" }, ...legendOf(runs).map(({ label, colour }) => html("span", {}, swatch(colour), label))),
      this.#zoom ? html("button", { "data-reset": "" }, "Reset zoom") : html("span", { class: "quiet" }, "Drag to zoom"),
    );

    const shown = [...plots].map(([name, plot]) => ({ name, plot, chart: this.#charts.get(name) ?? new Chart(this.#zoomTo) }));
    this.#charts = new Map(shown.map(({ name, chart }) => [name, chart]));
    arrange(this.#figures, shown.map(({ chart }) => chart.element));
    for (const { chart, plot } of shown) chart.show(plot, frame);
  }

  /** A hang has no length in steps, and neither has a run before its first step. @returns {Axis} */
  #axis() {
    const { runs } = this.#report;
    const needsTime = runs.length === 1 && (!runs[0].step || runs[0].findings.some((finding) => finding.kind === "stall"));
    return this.#chosenAxis ?? (needsTime ? "time" : "step");
  }

  /** @param {Extent | null} extent */
  #zoomTo = (extent) => {
    // A zoom is in the units of its axis, so that axis must stay.
    if (extent) this.#chosenAxis = this.#axis();
    this.#zoom = extent && [extent[0], Math.max(extent[1], extent[0] + 1)];
    this.show(this.#report);
  };
}
