// The HTML report, which shows the runs that are embedded in it.

import { ChartGroup } from "./charts.js";
import { byId, html, swatch } from "./dom.js";
import { isSerious, tabTitle } from "./findings.js";
import { dotted } from "./format.js";
import { colourAt } from "./plots.js";
import { RankList } from "./ranks.js";
import { RunCard, nameAndId, runHeading, runStory } from "./run.js";

/** @type {(report: RunReport) => HTMLElement[]} */
function oneRun(report) {
  const card = new RunCard();
  card.showSummary(report.runs[0], { isOpen: true, canClose: false });
  card.showAccount(report.runs[0]);
  card.showCharts(report);
  return [card.element];
}

/**
 * All findings come first, then the charts that the runs share, and then each run's ranks.
 * @type {(report: RunReport) => HTMLElement[]}
 */
function severalRuns(report) {
  const charts = new ChartGroup();
  charts.show(report);
  const stories = report.runs.map((run, index) =>
    html("section", { class: "run" }, runHeading(run, swatch(colourAt(index)), ...nameAndId(run)), ...runStory(run)),
  );
  const ranks = report.runs.map((run, index) => {
    const list = new RankList();
    list.show(run);
    return html("section", {}, html("h3", {}, swatch(colourAt(index)), "Ranks of ", ...nameAndId(run)), list.element);
  });
  return [...stories, ...(charts.element.hidden ? [] : [html("section", {}, charts.element)]), ...ranks];
}

/** @type {RunReport} */
const report = JSON.parse(byId("report").textContent ?? "");
const troubles = report.runs.flatMap(({ run, findings }) => findings.filter(isSerious).slice(0, 1).map((finding) => ({ run, finding })));
document.title = tabTitle(troubles, dotted(...report.runs.map(({ run }) => run), "otel_train"));

// The reader may be in another year and zone than the job was.
const written = new Date(report.time * 1000).toLocaleString("en", { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });
const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
byId("top").append(html("h1", {}, "otel_train"), html("span", { class: "quiet" }, `Report of ${written}. Times are in ${zone}.`));
byId("runs").append(...(report.runs.length === 1 ? oneRun(report) : severalRuns(report)));
