// A run's ranks: a row for each of a few, or a grid of states with rows for those that stand out.

import { html, onClick, patch, swatch } from "./dom.js";
import { isSerious, stack } from "./findings.js";
import { bytes, dotted, duration, isNumber, kindName, number, rankName } from "./format.js";

const MOST_ROWS = 8;
const MOST_NUMBERED_CELLS = 256;
const SECTIONS = Object.entries({ data: "data", compute: "compute", sync: "waiting" });

/** @typedef {{style: "fault" | "named", text: string} | null} Mark */

/** @type {(rank: Rank) => string} */
function stateOf(rank) {
  if (rank.state !== "running") return rank.state;
  return rank.waiting ? "waiting" : rank.stalled_seconds ? "stalled" : "running";
}

/**
 * Says which findings name a rank. While a run goes on, those that have ended no longer count.
 * @type {(rank: Rank, run: Account) => Mark}
 */
function markOf(rank, run) {
  const naming = run.findings.filter((one) => one.ranks.includes(rank.rank) && (one.ended === null || run.outcome !== "running"));
  const serious = [...rank.at_fault_in.map((kind) => ({ kind })), ...naming.filter(isSerious)];
  const kinds = [...new Set((serious.length ? serious : naming).map(kindName))].join(", ");
  if (!kinds) return null;
  return serious.length ? { style: "fault", text: `at fault: ${kinds}` } : { style: "named", text: kinds };
}

/** @type {(rank: Rank) => {section: string, name: string, percent: number}[]} */
function sharesOf({ section_seconds: seconds }) {
  const total = SECTIONS.reduce((sum, [section]) => sum + (seconds[section] ?? 0), 0);
  return total ? SECTIONS.map(([section, name]) => ({ section, name, percent: (100 * (seconds[section] ?? 0)) / total })) : [];
}

/** @type {(rank: Rank) => string} */
const sharesInWords = (rank) => sharesOf(rank).map(({ name, percent }) => `${name} ${percent.toFixed(0)}%`).join(", ");

/** @type {(rank: Rank) => HTMLElement | null} */
function timeBar(rank) {
  const parts = sharesOf(rank).map(({ section, percent }) => html("span", { class: section, style: `width: ${percent.toFixed(1)}%` }));
  const words = sharesInWords(rank);
  return words ? html("span", { class: "bar", role: "img", "aria-label": words, title: words }, ...parts) : null;
}

/** @type {(rank: Rank) => string} */
function throughput(rank) {
  if (rank.state !== "running") return "";
  if (isNumber(rank.tokens_per_second)) return `${number(rank.tokens_per_second)} tokens/s`;
  return isNumber(rank.steps_per_second) ? `${number(rank.steps_per_second)} steps/s` : "";
}

/** @type {(rank: Rank) => string} */
function memory({ gpu_peak_bytes: peak, gpu_limit_bytes: limit, gpu_allocated_bytes: used, host_resident_bytes: host }) {
  if (isNumber(peak)) return `GPU peak ${bytes(peak)}${isNumber(limit) ? ` of ${bytes(limit)}` : ""}`;
  if (isNumber(used)) return `GPU ${bytes(used)}`;
  return isNumber(host) ? `host ${bytes(host)}` : "";
}

/** @type {(rank: Rank) => string} */
function progress({ progress: ratio, eta_seconds: eta, state }) {
  return dotted(isNumber(ratio) && `${Math.floor(ratio * 100)}%`, state === "running" && isNumber(eta) && `${duration(eta)} left`);
}

/** @type {(rank: Rank, run: Account) => HTMLElement} */
function stateBadges(rank, run) {
  const [state, mark] = [stateOf(rank), markOf(rank, run)];
  return html(
    "span",
    {},
    html("span", { class: `badge ${state}` }, rank.restarts ? `${state}, restart ${rank.restarts}` : state),
    " ",
    mark && html("span", { class: `badge ${mark.style}` }, mark.text),
  );
}

/** @type {[string, (rank: Rank, run: Account) => HTMLElement | string | null][]} */
const COLUMNS = [
  ["Rank", (rank) => (rank.rank < 0 ? "command" : String(rank.rank))],
  ["State", stateBadges],
  ["Host", (rank, run) => (run.hosts.length > 1 ? rank.host : null)],
  ["Stage", (rank) => rank.stage],
  ["Step", (rank) => number(rank.step)],
  ["Progress", progress],
  ["Loss", (rank) => (typeof rank.loss === "string" ? html("span", { class: "bad" }, rank.loss) : number(rank.loss))],
  ["Throughput", throughput],
  ["Memory", memory],
  ["Time", timeBar],
];

/** @type {(ranks: Rank[], run: Account) => HTMLElement} */
function table(ranks, run) {
  const columns = COLUMNS.filter(([, content]) => ranks.some((rank) => content(rank, run)));
  const rows = ranks.map((rank) => {
    // A rank that only waited or followed has a problem too, but red is for the culprit.
    const tone = markOf(rank, run)?.style === "fault" ? "bad" : "quiet";
    const more = [
      rank.problem && html("span", { class: `problem ${tone}` }, rank.problem),
      rank.stack.length > 0 && stack("Stack", rank.stack),
    ];
    return html(
      "tbody",
      { "data-key": rank.rank },
      html("tr", {}, ...columns.map(([label, content]) => html("td", { "data-key": label, "data-label": label }, content(rank, run)))),
      more.some(Boolean) && html("tr", { class: "more" }, html("td", { colspan: columns.length }, html("div", {}, ...more))),
    );
  });
  return html("table", {}, html("thead", {}, html("tr", {}, ...columns.map(([label]) => html("th", {}, label)))), ...rows);
}

/** @type {(run: Account, chosen: number | null) => HTMLElement[]} */
function grid(run, chosen) {
  const ranks = run.ranks.filter((rank) => rank.rank >= 0).sort((a, b) => a.rank - b.rank);
  const isDense = ranks.length > MOST_NUMBERED_CELLS;
  /** @type {Map<string, number>} */
  const counts = new Map();
  const cells = ranks.map((rank) => {
    const [state, mark] = [stateOf(rank), markOf(rank, run)];
    counts.set(state, (counts.get(state) ?? 0) + 1);
    const title = dotted(`${rankName(rank.rank)}: ${state}`, mark && mark.text, sharesInWords(rank));
    const attributes = { "data-key": rank.rank, "data-rank": rank.rank, "aria-pressed": rank.rank === chosen, "aria-label": title, title };
    return html("button", { class: `cell ${mark?.style ?? state}`, ...attributes }, !isDense && String(rank.rank), timeBar(rank));
  });
  const badges = [...counts].map(([state, count]) => html("span", { class: `badge ${state}` }, `${number(count)} ${state}`));
  return [
    html("div", { class: "legend states", "data-key": "states" }, ...badges, "Choose a rank to see its row."),
    html("div", { class: isDense ? "grid dense" : "grid", "data-key": "grid" }, ...cells),
  ];
}

/** @type {(run: Account) => HTMLElement} */
function timeSpent(run) {
  const stages = Object.entries(run.stage_seconds).filter(([, seconds]) => seconds >= 0.05).sort((a, b) => b[1] - a[1]);
  const total = stages.reduce((sum, [, seconds]) => sum + seconds, 0);
  const words = stages.map(([stage, seconds]) => `${stage} ${duration(seconds)} (${((100 * seconds) / total).toFixed(0)}%)`);
  const keys = run.ranks.some(sharesInWords) ? SECTIONS : [];
  return html(
    "div",
    { class: "legend spent", "data-key": "spent" },
    words.length > 0 && html("span", { style: "margin-right: auto" }, `Where the time went: ${words.join(", ")}`),
    ...keys.map(([section, name]) => html("span", {}, swatch(`var(--${section})`), name)),
  );
}

export class RankList {
  element = html("div", { class: "ranks" });
  /** @type {Account | null} */
  #run = null;
  /** @type {number | null} */
  #chosen = null;

  constructor() {
    onClick(this.element, "data-rank", (rank) => {
      this.#chosen = this.#chosen === Number(rank) ? null : Number(rank);
      if (this.#run) this.show(this.#run);
    });
  }

  /** @param {Account} run */
  show(run) {
    this.#run = run;
    const isMany = run.ranks.filter((rank) => rank.rank >= 0).length > MOST_ROWS;
    const named = run.ranks.filter((rank) => markOf(rank, run)).slice(0, MOST_ROWS);
    const others = run.ranks.filter((rank) => !isMany || rank.rank === this.#chosen);
    const listed = [...new Set([...named, ...others])];
    // If no rank of many is named or chosen, the first one stands for the others.
    const rows = listed.length ? listed : run.ranks.slice(0, 1);
    patch(this.element, ...(isMany ? grid(run, this.#chosen) : []), rows.length > 0 && table(rows, run), timeSpent(run));
  }
}
