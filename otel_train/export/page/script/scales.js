// Scales and ticks of the two axes.

import { byteUnit, clock, day, isNumber, number } from "./format.js";

const [MINUTE, HOUR, DAY] = [60, 3600, 86400];
const TIME_INTERVALS = [
  ...[1, 2, 5, 10, 15, 30].flatMap((count) => [count, count * MINUTE]),
  ...[1, 2, 3, 6, 12].map((count) => count * HOUR),
].sort((a, b) => a - b);

/** @type {(extent: Extent, pixels: Extent, isLog?: boolean) => Scale} */
export function scaleOf(extent, [first, last], isLog = false) {
  // Halving keeps the difference of two huge values finite.
  const measure = isLog ? Math.log10 : (/** @type {number} */ value) => value / 2;
  const [low, high] = extent.map(measure);
  return (value) => (isNumber(value) && (value > 0 || !isLog) ? first + ((measure(value) - low) / (high - low)) * (last - first) : NaN);
}

/**
 * Returns the range of the values within `extent`, or null if there are none.
 * @type {(plot: Plot, extent: Extent, isLog: boolean) => Extent | null}
 */
export function valueExtent(plot, [start, end], isLog) {
  let [low, high] = [Infinity, -Infinity];
  for (const { x, value: values } of plot.traces) {
    values.forEach((value, i) => {
      // A line that crosses the whole extent has no point in it, so its two ends count.
      const crosses = (x[i] < start && x[i + 1] > end) || (x[i - 1] < start && x[i] > end);
      if (!isNumber(value) || (isLog && value <= 0) || !(crosses || (x[i] >= start && x[i] <= end))) return;
      [low, high] = [Math.min(low, value), Math.max(high, value)];
    });
  }
  if (low > high) return null;
  if (isLog) return high / low > 1.0001 ? [low, high] : [low / 2, high * 2];
  if (plot.fromZero && low >= 0) return [0, high * 1.05 || 1];
  const margin = high - low > Math.abs(high) * 1e-9 ? high / 25 - low / 25 : Math.abs(high) / 10 || 1;
  return [Math.max(low - margin, low < 0 ? -Number.MAX_VALUE : 0), Math.min(high + margin, Number.MAX_VALUE)];
}

/** @type {(least: number) => number} */
function roundInterval(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
}

/** @type {(extent: Extent, interval: number, offset?: number) => number[]} */
function multiples([low, high], interval, offset = 0) {
  const first = Math.ceil((low - offset) / interval);
  const length = Math.floor((high - offset) / interval) - first + 1;
  return Array.from({ length }, (_, i) => (first + i) * interval + offset);
}

/**
 * The margin of a chart has no room for eight digits.
 * @type {(value: number) => string}
 */
const tickText = (value) => (Math.abs(value) >= 1e6 && Math.abs(value) < 1e9 ? `${number(value / 1e6, 7)}M` : number(value, 7));

/** @type {(extent: Extent, unit: string, isLog: boolean) => Tick[]} */
export function valueTicks(extent, unit, isLog) {
  const [size, name] = unit === "bytes" ? byteUnit(extent[1]) : [1, ""];
  const [low, high] = extent.map((value) => value / size);
  let values = multiples([low, high], roundInterval(high / 5 - low / 5));
  if (isLog && high / low > 10) {
    const [first, last] = [low, high].map(Math.log10);
    const powers = multiples([Math.floor(first), last], Math.ceil((last - first) / 5)).map((exponent) => 10 ** exponent);
    values = powers.flatMap((power) => (last - first < 3 ? [power, 3 * power] : power)).filter((one) => one >= low && one <= high);
  }
  return values.map((value) => ({ value: value * size, text: `${tickText(value)} ${name}`.trim() }));
}

/** @type {(extent: Extent, axis: Axis, most: number) => Tick[]} */
export function axisTicks(extent, axis, most) {
  const least = Math.max((extent[1] - extent[0]) / most, 1);
  if (axis === "step") return multiples(extent, roundInterval(least)).map((value) => ({ value, text: number(value, 7) }));

  const interval = TIME_INTERVALS.find((one) => one >= least) ?? roundInterval(Math.max(least / DAY, 1)) * DAY;
  if (axis === "elapsed") {
    const [size, name] = interval >= DAY ? [DAY, "d"] : interval >= HOUR ? [HOUR, "h"] : interval >= MINUTE ? [MINUTE, "min"] : [1, "s"];
    return multiples(extent, interval).map((value) => ({ value, text: `${number(value / size)} ${name}` }));
  }
  return multiples(extent, interval, new Date(extent[0] * 1000).getTimezoneOffset() * MINUTE).map((value) => {
    const text = clock(value, interval < MINUTE);
    // Where summer time begins or ends, a tick can fall an hour before midnight.
    return { value, text: interval >= DAY || text === "00:00" ? day(value + HOUR) : text };
  });
}
