// Findings in words, and the tab's title.

import { html } from "./dom.js";
import { dotted, duration, kindName, moment, rankNames } from "./format.js";

// A run keeps up to 50 findings, which would push its ranks and charts out of sight.
const MOST_ENDED_SHOWN = 3;

/** @type {(finding: Finding) => boolean} */
export const isSerious = (finding) => finding.severity !== "notice";

/** @type {(finding: Finding) => boolean} */
export const isTrouble = (finding) => isSerious(finding) && finding.ended === null;

/** @type {(title: string, lines: string[]) => HTMLElement} */
export const stack = (title, lines) =>
  html(
    "details",
    { "data-key": title },
    html("summary", {}, title),
    html("pre", {}, ...lines.map((line) => html("span", {}, line))),
  );

/** @type {(finding: Finding) => HTMLElement} */
function findingNote(finding) {
  const { severity, since, ended, ranks, where } = finding;
  const facts = dotted(
    `${severity}: ${kindName(finding)}`,
    ended === null ? `since ${moment(since)}` : `${moment(since)}, for ${duration(ended - since)}`,
    finding.outcome,
  );
  return html(
    "article",
    { class: `finding ${severity}${ended === null ? "" : " over"}`, "data-key": `${finding.kind} ${finding.number}` },
    // A summary keeps its present tense after the end.
    ended !== null && html("span", { class: "quiet" }, "Ended: "),
    html("strong", {}, finding.summary),
    html(
      "p",
      { class: "heading" },
      ranks.length > 0 && html("span", { class: `badge ${isSerious(finding) ? "fault" : "named"}` }, rankNames(ranks)),
      where && html("code", {}, where),
      html("span", { class: "quiet", "data-key": "facts" }, facts),
    ),
    finding.evidence.length > 0 && html("ul", {}, ...finding.evidence.map((line) => html("li", {}, line))),
    finding.advice && html("p", { "data-key": "advice" }, finding.advice),
    ...Object.entries(finding.stacks).map(([whose, lines]) => stack(`Stack of ${whose}`, lines)),
  );
}

/** @type {(findings: Finding[]) => HTMLElement[]} */
export function findingNotes(findings) {
  const folded = findings.filter((finding) => finding.ended !== null).slice(MOST_ENDED_SHOWN);
  const notes = findings.filter((finding) => !folded.includes(finding)).map(findingNote);
  if (!folded.length) return notes;
  return [...notes, html("details", {}, html("summary", {}, `${folded.length} more that ended`), ...folded.map(findingNote))];
}

/**
 * The trouble comes first, since a tab shows only the start of its title.
 * @type {(troubles: {run: string, finding: Finding}[], otherwise: string) => string}
 */
export function tabTitle(troubles, otherwise) {
  if (!troubles.length) return otherwise;
  const [{ run, finding }, ...others] = troubles;
  const culprit = finding.ranks.length ? `, ${rankNames(finding.ranks)}` : "";
  return dotted(`⚠ ${kindName(finding)}${culprit}`, run, others.length > 0 && `${others.length} more`, "otel_train");
}
