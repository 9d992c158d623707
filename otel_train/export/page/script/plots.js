// Turns the curves of one or several runs into what the charts draw.

import { clock, duration, isNumber, kindName, moment, number, rankName, runName } from "./format.js";

// None is red, which is kept for trouble.
const COLOURS = ["#2f7be0", "#e08a1e", "#21a179", "#9a62d6", "#1fa8c4", "#d667b1", "#a39322", "#7d8a99"];
const FROM_ZERO = /_per_second$|_bytes$|^learning_rate$/;
const LASTING_KINDS = ["stall", "straggler", "throughput_drop"];
// Only these happen at one step. The step of the others is where they were last seen.
const STOPPING_KINDS = ["stall", "failure", "lost"];

/** @type {(index: number) => string} */
export const colourAt = (index) => COLOURS[index % COLOURS.length];

/** @type {(run: Account) => number[]} */
const ranksWithLines = (run) => [...new Set(run.curves.flatMap((curve) => curve.lines.map((line) => line.rank)))].sort((a, b) => a - b);

/** @type {(run: Account) => boolean} */
const hasBand = (run) => run.curves.some((curve) => curve.band);

/**
 * Says what each colour stands for: a run if there are several, and otherwise a rank or the band.
 * @type {(runs: Account[]) => {label: string, colour: string}[]}
 */
export function legendOf(runs) {
  if (runs.length !== 1) return runs.map((run, index) => ({ label: runName(run), colour: colourAt(index) }));
  const [run] = runs;
  const covered = run.curve_ranks < run.rank_count ? `${run.curve_ranks} of ${number(run.rank_count)}` : run.curve_ranks;
  const band = hasBand(run) ? [`middle and range of ${covered} ranks`] : [];
  return [...band, ...ranksWithLines(run).map(rankName)].map((label, index) => ({ label, colour: colourAt(index) }));
}

/**
 * Places points on the axis. One without a step goes to the next known step, or else to the last.
 * @type {(points: Points, axis: Axis, run: Account) => number[]}
 */
function places({ time, step }, axis, run) {
  if (axis !== "step") return axis === "time" ? time : time.map((one) => one - run.began);
  let known = step.findLast(isNumber) ?? NaN;
  return step.toReversed().map((one) => (known = one ?? known)).reverse();
}

/** @type {(step: number | null, time: number, axis: Axis, run: Account) => string} */
function stepAndTime(step, time, axis, run) {
  const when = axis === "elapsed" ? `after ${duration(time - run.began)}` : run.updated - run.began > 43200 ? moment(time) : clock(time);
  return `${step === null ? "step unknown" : `step ${number(step)}`}, ${when}`;
}

/**
 * The record breaks a line at a long pause only, and a job with a short stall limit can hang for less.
 * @type {(points: Points, run: Account) => Set<number>}
 */
function breaksAtHangs({ time }, run) {
  const indices = run.findings.flatMap(({ kind, since, ended }) => {
    if (kind !== "stall" || ended === null) return [];
    const after = time.findIndex((one) => one > (since + ended) / 2);
    // A rank that went on stepping has points within the hang, and keeps its line.
    return after > 0 && time[after] - time[after - 1] > (ended - since) / 2 ? after : [];
  });
  return new Set(indices);
}

/** @type {(plot: Plot, curve: Curve, run: Account, axis: Axis, runColour: string | null) => void} */
function addCurve(plot, curve, run, axis, runColour) {
  const prefix = runColour ? `${runName(run)}, ` : "";
  /** @type {(label: string, colour: string, points: Points, value: Value[]) => Trace} */
  const trace = (label, colour, points, value) => ({
    label: prefix + label,
    colour: runColour ?? colour,
    x: places(points, axis, run),
    value,
    isEdge: false,
    // Memory is measured during a hang too.
    breaks: curve.unit === "bytes" ? new Set() : breaksAtHangs(points, run),
    origin: (index) => stepAndTime(points.step[index], points.time[index], axis, run),
  });

  const { band, lines, nonfinite } = curve;
  if (band) {
    const low = { ...trace("lowest", COLOURS[0], band, band.low), isEdge: true };
    const high = { ...trace("highest", COLOURS[0], band, band.high), isEdge: true };
    high.origin = (index) => {
      const rank = band.high_rank[index];
      return (rank === null ? "" : `${rankName(rank)}, `) + stepAndTime(band.high_step[index], band.time[index], axis, run);
    };
    plot.bands.push({ low, high });
    plot.traces.push(high, trace("middle", COLOURS[0], band, band.middle), low);
  }
  const [ranks, firstColour] = [ranksWithLines(run), Number(hasBand(run))];
  for (const line of lines) {
    plot.traces.push(trace(rankName(line.rank), colourAt(firstColour + ranks.indexOf(line.rank)), line, line.value));
  }

  const neighbours = band ?? lines[0] ?? { time: [], step: [] };
  const neighbourSteps = places(neighbours, "step", run);
  for (const { rank, time, step } of nonfinite) {
    const placed = step ?? neighbourSteps.at(neighbours.time.findIndex((one) => one >= time)) ?? null;
    const [x] = places({ time: [time], step: [placed] }, axis, run);
    plot.nonfinite.push({ x, text: `${prefix}${rankName(rank)}: not finite, ${stepAndTime(step, time, axis, run)}` });
  }
}

/**
 * Returns a plot for each name of a curve. Runs that share a name share its plot.
 * @type {(runs: Account[], axis: Axis) => Map<string, Plot>}
 */
export function plotsOf(runs, axis) {
  /** @type {Map<string, Plot>} */
  const plots = new Map();
  runs.forEach((run, index) => {
    for (const curve of run.curves) {
      const { name, title, unit } = curve;
      const plot = plots.get(name) ?? { title, unit, fromZero: FROM_ZERO.test(name), traces: [], bands: [], nonfinite: [] };
      plots.set(name, plot);
      addCurve(plot, curve, run, axis, runs.length > 1 ? colourAt(index) : null);
    }
  });
  return plots;
}

/**
 * Returns the findings that explain the shape of the curves. One that lasts has a length on a time axis.
 * @type {(runs: Account[], axis: Axis, now: number) => Incident[]}
 */
export const incidentsOf = (runs, axis, now) =>
  runs.flatMap((run) =>
    run.findings.flatMap((finding) => {
      const { kind, since, step } = finding;
      const lasts = LASTING_KINDS.includes(kind);
      if (!(STOPPING_KINDS.includes(kind) || (lasts && axis !== "step"))) return [];
      const until = lasts ? (finding.ended ?? (run.outcome === "running" ? now : run.updated)) : since;
      const [start, end] = places({ time: [since, until], step: [step, step] }, axis, run);
      const label = runs.length > 1 ? `${kindName(finding)} of ${run.run}` : kindName(finding);
      return isNumber(start) ? { label, extent: /** @type {Extent} */ ([start, Math.max(start, end)]) } : [];
    }),
  );

/**
 * Returns the stretch of the axis that holds everything. An open hang thus makes the axis run on past the last step.
 * @type {(plots: Plot[], incidents: Incident[], axis: Axis) => Extent}
 */
export function fullExtent(plots, incidents, axis) {
  let [start, end] = [axis === "elapsed" ? 0 : Infinity, -Infinity];
  const lists = plots.flatMap((plot) => [...plot.traces.map((trace) => trace.x), plot.nonfinite.map((mark) => mark.x)]);
  for (const list of [...lists, ...incidents.map((incident) => incident.extent)]) {
    for (const x of list) {
      if (x < start) start = x;
      if (x > end) end = x;
    }
  }
  if (start > end) return [0, 1];
  return [start, Math.max(end, start + 1)];
}
