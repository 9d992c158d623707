// Numbers, times and names as the page writes them.

/** @type {(value: unknown) => value is number} */
export const isNumber = (value) => typeof value === "number" && Number.isFinite(value);

/** @type {(value: Value, digits?: number) => string} */
export function number(value, digits = 4) {
  if (typeof value !== "number") return value ?? "";
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-3)) return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  return value.toLocaleString("en", size >= 10 ** (digits - 1) ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
}

/** @type {(value: number) => [number, string]} */
export const byteUnit = (value) => (value >= 2 ** 30 ? [2 ** 30, "GiB"] : [2 ** 20, "MiB"]);

/** @type {(value: number) => string} */
export function bytes(value) {
  const [size, unit] = byteUnit(value);
  return `${(value / size).toFixed(unit === "GiB" ? 1 : 0)} ${unit}`;
}

/** @type {(seconds: number) => string} */
export function duration(seconds) {
  if (seconds < 120) return `${Math.max(seconds, 0).toFixed(seconds < 0.95 ? 1 : 0)} s`;
  if (seconds < 7200) return `${(seconds / 60).toFixed(0)} min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)} h` : `${(seconds / 86400).toFixed(1)} d`;
}

/** @type {(time: number, hasSeconds?: boolean) => string} */
export const clock = (time, hasSeconds = true) => new Date(time * 1000).toTimeString().slice(0, hasSeconds ? 8 : 5);

/** @type {(time: number) => string} */
export const day = (time) => new Date(time * 1000).toLocaleDateString("en", { month: "short", day: "numeric" });

/** @type {(time: number) => string} */
export const moment = (time) => `${day(time)}, ${clock(time)}`;

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @type {(rank: number) => string} */
export const rankName = (rank) => (rank < 0 ? "command" : `rank ${rank}`);

/** @type {(ranks: number[]) => string} */
export function rankNames(ranks) {
  if (ranks.length === 1) return rankName(ranks[0]);
  return ranks.length > 4 ? counted(ranks.length, "rank") : `ranks ${ranks.join(", ")}`;
}

/** @type {(run: Summary) => string} */
export const runName = (run) => `${run.run} ${run.run_id}`;

/** @type {(...parts: (string | null | false)[]) => string} */
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");

/** @type {Record<string, string>} */
const KIND_NAMES = {
  nonfinite_loss: "loss not finite",
  nonfinite_gradients: "gradients not finite",
  stall: "hang",
  gpu_fault: "GPU fault",
  gpu_memory: "GPU memory",
};

/**
 * Names a kind of finding. A silence that has not warned may be a long evaluation, so it is not called a hang.
 * @type {(finding: {kind: string, severity?: string}) => string}
 */
export const kindName = ({ kind, severity }) =>
  kind === "stall" && severity === "notice" ? "silence" : (KIND_NAMES[kind] ?? kind.replaceAll("_", " "));
