// The exporter's page, which lists its runs and follows the open ones.

import { arrange, byId, html, patch } from "./dom.js";
import { REFRESH_MS, Refusal, RunFeed, fetchJson } from "./feed.js";
import { tabTitle } from "./findings.js";
import { clock, counted, dotted, duration } from "./format.js";

// Each open run costs the exporter two requests for each update.
const MOST_OPENED = 6;

/** @type {Map<string, RunFeed>} */
let feeds = new Map();
/** @type {number | null} */
let answeredAt = null;
let isStale = false;

const counts = html("span", { id: "counts", class: "quiet" });
const recordedHeading = html("h2", {}, "Recorded runs");
byId("top").append(html("h1", {}, "otel_train"), counts, html("a", { href: "metrics" }, "Metrics"));

const servedFeeds = () => [...feeds.values()].filter((feed) => feed.summary.is_served);

/** @param {string} text */
function showNotice(text) {
  const notice = byId("notice");
  patch(notice, text);
  notice.hidden = !text;
  notice.classList.toggle("stale", isStale);
}

function showOverview() {
  const [all, served] = [[...feeds.values()], servedFeeds()];
  const troubles = served.flatMap(({ summary: { run }, trouble }) => (trouble ? { run, finding: trouble } : []));
  const running = all.filter((feed) => feed.summary.outcome === "running").length;
  document.title = dotted(isStale && "No contact", tabTitle(troubles, "otel_train"));
  patch(counts, all.length > 0 && dotted(counted(all.length, "run"), `${running} running`, troubles.length > 0 && `${troubles.length} in trouble`));

  const recorded = all.filter((feed) => !feed.summary.is_served).map((feed) => feed.card.element);
  arrange(byId("runs"), [...troubledFirst(served).map((feed) => feed.card.element), ...(recorded.length ? [recordedHeading] : []), ...recorded]);
}

/** @type {(some: RunFeed[]) => RunFeed[]} */
const troubledFirst = (some) => some.toSorted((a, b) => Number(!a.trouble) - Number(!b.trouble));

/** @param {RunList} list */
function show({ runs, files_skipped: skipped }) {
  feeds = new Map(runs.map((summary) => [summary.id, Object.assign(feeds.get(summary.id) ?? new RunFeed(summary), { summary })]));
  // An open run never closes by itself, since someone may be reading it.
  const served = troubledFirst(servedFeeds());
  for (const feed of served.slice(0, MOST_OPENED)) {
    const hasRoom = feed.trouble || served.filter((one) => one.isOpen).length < MOST_OPENED;
    if (hasRoom && !feed.wasToggled) feed.isOpen = true;
  }
  for (const feed of feeds.values()) feed.refresh().then(() => feed.isOpen && showOverview());

  if (skipped) showNotice(`Rank files skipped: ${skipped}. The exporter's log says why.`);
  else showNotice(runs.length ? "" : "No runs yet. They appear here when a job records to this exporter's directory.");
}

/** @param {unknown} error */
function showFailure(error) {
  const cause = error instanceof Refusal ? `The exporter answers with an error: ${error.message}` : "The exporter does not answer.";
  const age = answeredAt && ` These numbers are ${duration((Date.now() - answeredAt) / 1000)} old, from ${clock(answeredAt / 1000)}.`;
  showNotice(cause + (age ?? ""));
}

async function poll() {
  try {
    /** @type {RunList | null} */
    const list = await fetchJson("runs.json").catch((error) => {
      isStale = true;
      showFailure(error);
      return null;
    });
    if (list) {
      [answeredAt, isStale] = [Date.now(), false];
      show(list);
    }
    showOverview();
  } finally {
    setTimeout(poll, REFRESH_MS);
  }
}

poll();
