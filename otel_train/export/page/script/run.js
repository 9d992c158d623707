// One run's card: its heading, findings, ranks and charts.

import { ChartGroup } from "./charts.js";
import { html, patch } from "./dom.js";
import { findingNotes, isSerious, isTrouble } from "./findings.js";
import { counted, dotted, duration, isNumber, moment, number } from "./format.js";
import { RankList } from "./ranks.js";

const MOST_HOSTS_NAMED = 4;

/** @type {(run: Summary) => (HTMLElement | string)[]} */
export const nameAndId = (run) => [html("bdi", {}, run.run), " ", html("bdi", { class: "quiet" }, run.run_id)];

/**
 * A run in trouble may still be running, but green would say that all is well.
 * @type {(run: Summary) => HTMLElement}
 */
function outcomeBadge({ outcome, finding }) {
  if (outcome === "running" && finding && isTrouble(finding)) {
    const isHung = finding.kind === "stall";
    return html("span", { class: isHung ? "badge outcome hung" : "badge outcome" }, isHung ? "hung" : outcome);
  }
  return html("span", { class: `badge outcome ${outcome}` }, outcome === "unknown" ? "out of contact" : outcome);
}

/** @type {(run: Summary, ...title: (HTMLElement | string)[]) => HTMLElement} */
export function runHeading(run, ...title) {
  const facts = dotted(
    isNumber(run.step) && `step ${number(run.step)}`,
    counted(run.rank_count, "rank"),
    `began ${moment(run.began)}`,
    `${run.outcome === "running" ? "for" : "ran"} ${duration(run.updated - run.began)}`,
    run.outcome === "unknown" && `last heard from ${moment(run.updated)}`,
  );
  return html(
    "div",
    { class: "heading" },
    html("h2", {}, ...title),
    outcomeBadge(run),
    html("span", { class: "quiet" }, facts),
  );
}

/** @type {(run: Account) => HTMLElement[]} */
export function runStory(run) {
  const hosts = run.hosts.length > MOST_HOSTS_NAMED ? counted(run.hosts.length, "host") : run.hosts.join(", ");
  return [
    ...findingNotes(run.findings),
    ...run.problems.map((problem) => html("p", { class: "bad" }, problem)),
    html(
      "p",
      { class: "quiet origin", "data-key": "origin" },
      !run.findings.length && html("span", {}, "No findings. "),
      hosts && `On ${hosts}${run.command ? ": " : "."}`,
      run.command && html("code", {}, run.command),
    ),
  ];
}

export class RunCard {
  #heading = html("div");
  #story = html("div");
  #ranks = new RankList();
  #charts = new ChartGroup();
  #body = html("div", {}, this.#story, this.#ranks.element, this.#charts.element);
  element = html("section", { class: "run" }, this.#heading, this.#body);

  /**
   * Shows the heading. A closed card has its first finding below that, and nothing else.
   * @param {Summary} run
   * @param {{isOpen: boolean, canClose: boolean, error?: string}} state
   */
  showSummary(run, { isOpen, canClose, error = "" }) {
    const toggle = { class: "toggle", "data-toggle": "", "aria-expanded": isOpen };
    const { finding } = run;
    patch(
      this.#heading,
      runHeading(run, ...(canClose ? [html("button", toggle, ...nameAndId(run))] : nameAndId(run))),
      !isOpen && finding && html("p", { class: isSerious(finding) ? "first bad" : "first" }, finding.summary),
      isOpen && error && html("p", { class: "bad" }, error),
    );
    this.#body.hidden = !isOpen;
  }

  /** @param {Account} run */
  showAccount(run) {
    patch(this.#story, ...runStory(run));
    this.#ranks.show(run);
  }

  /** @param {RunReport} report */
  showCharts(report) {
    this.#charts.show(report);
  }
}
