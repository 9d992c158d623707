// Keeps one run's card up to date from the exporter.

import { onClick } from "./dom.js";
import { isTrouble } from "./findings.js";
import { RunCard } from "./run.js";

export const REFRESH_MS = 2000;
const CURVES_TIMEOUT_MS = 120_000;
// The curves of a long run are megabytes. Resting this many times as long as they took spares the exporter.
const REST_FACTOR = 10;

/** @type {(url: string, timeoutMs?: number) => Promise<any>} */
export async function fetchJson(url, timeoutMs = 10_000) {
  // A browser refuses to fetch from an address with a password in it, and sends the page's password by itself.
  const address = Object.assign(new URL(url, location.href), { username: "", password: "" });
  const response = await fetch(address, { cache: "no-store", signal: AbortSignal.timeout(timeoutMs) });
  if (!response.ok) throw new Refusal((await response.text()).trim());
  return response.json();
}

/** The exporter answered with an error. Its message is the exporter's own sentence. */
export class Refusal extends Error {}

export class RunFeed {
  card = new RunCard();
  isOpen = false;
  wasToggled = false;
  /** @type {Finding[] | null} */
  #findings = null;
  #isFetchingAccount = false;
  #curvesDue = 0;
  /** The state of the ended run whose curves are shown. They are fetched again only if it changes. */
  #finalState = "";
  #errors = { account: "", curves: "" };

  /** @param {Summary} summary */
  constructor(summary) {
    this.summary = summary;
    onClick(this.card.element, "data-toggle", () => {
      [this.isOpen, this.wasToggled] = [!this.isOpen, true];
      this.refresh();
    });
  }

  /** The first open finding that warns. */
  get trouble() {
    const findings = (this.isOpen && this.#findings) || (this.summary.finding ? [this.summary.finding] : []);
    return findings.find(isTrouble);
  }

  /** Shows the summary, and fetches what is due. It ends when the findings are in, and does not wait for the curves. */
  async refresh() {
    this.#showSummary();
    if (!this.isOpen) return;
    this.#refreshCurves();
    if (this.#isFetchingAccount) return;
    this.#isFetchingAccount = true;
    const report = await this.#fetch("account", "&curves=0");
    this.#isFetchingAccount = false;
    if (!report) return;
    this.#findings = report.runs[0].findings;
    this.card.showAccount(report.runs[0]);
  }

  async #refreshCurves() {
    const { outcome, updated } = this.summary;
    const [state, start] = [`${outcome} ${updated}`, performance.now()];
    if (document.hidden || start < this.#curvesDue || state === this.#finalState) return;
    this.#curvesDue = Infinity;
    const report = await this.#fetch("curves", "", CURVES_TIMEOUT_MS);
    try {
      if (report) this.card.showCharts(report);
      if (report && outcome !== "running") this.#finalState = state;
    } finally {
      const took = performance.now() - start;
      this.#curvesDue = start + Math.max(REFRESH_MS, Math.min(took * REST_FACTOR, CURVES_TIMEOUT_MS));
    }
  }

  /**
   * @param {"account" | "curves"} part
   * @param {string} query
   * @param {number} [timeoutMs]
   * @returns {Promise<RunReport | null>}
   */
  async #fetch(part, query, timeoutMs) {
    try {
      const report = await fetchJson(`report.json?run=${encodeURIComponent(this.summary.id)}${query}`, timeoutMs);
      this.#errors[part] = "";
      return report;
    } catch (error) {
      // The page's own notice tells of an exporter that is gone.
      if (error instanceof Refusal) this.#errors[part] = error.message;
      if (error instanceof DOMException) this.#errors[part] = `The exporter is too slow to send this run's ${part}.`;
      return null;
    } finally {
      this.#showSummary();
    }
  }

  #showSummary() {
    this.card.showSummary(this.summary, { isOpen: this.isOpen, canClose: true, error: this.#errors.account || this.#errors.curves });
  }
}
