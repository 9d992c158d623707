// The geometry of lines and bands.

/** @typedef {[number, number][]} Polyline */

/**
 * Returns the first and last index of each unbroken stretch. A missing value breaks a line, and so does a step that
 * goes back.
 * @type {(trace: Trace, isDrawn: (index: number) => boolean) => Extent[]}
 */
function stretches({ x, breaks }, isDrawn) {
  /** @type {Extent[]} */
  const found = [];
  x.forEach((place, i) => {
    if (Number.isNaN(place) || !isDrawn(i)) return;
    const last = found.at(-1);
    if (last && last[1] === i - 1 && place >= x[i - 1] && !breaks.has(i)) last[1] = i;
    else found.push([i, i]);
  });
  return found;
}

/**
 * Returns a stretch in pixels. Each column keeps its first, highest, lowest and last point, so a spike of one step
 * shows at any width.
 * @type {(trace: Trace, stretch: Extent, extent: Extent, x: Scale, y: Scale) => Polyline}
 */
function polyline(trace, [first, last], [start, end], x, y) {
  /** @type {Polyline[]} */
  const columns = [];
  for (let i = first; i <= last; i++) {
    // One point beyond each edge stays, so that the line reaches the edge.
    if (trace.x[Math.min(i + 1, last)] < start || trace.x[Math.max(i - 1, first)] > end) continue;
    const point = /** @type {[number, number]} */ ([x(trace.x[i]), y(trace.value[i])]);
    const column = columns.at(-1);
    if (column && Math.floor(column[0][0]) === Math.floor(point[0])) column.push(point);
    else columns.push([point]);
  }
  return columns.flatMap((column) => {
    const top = column.reduce((a, b) => (b[1] < a[1] ? b : a));
    const bottom = column.reduce((a, b) => (b[1] > a[1] ? b : a));
    return column.filter((point, i) => i === 0 || i === column.length - 1 || point === top || point === bottom);
  });
}

/** @type {(points: Polyline) => string} */
const through = (points) => `M${points.map(([x, y]) => `${x.toFixed(1)} ${y.toFixed(1)}`).join("L")}`;

/** @type {(trace: Trace, extent: Extent, x: Scale, y: Scale) => string} */
export const linePath = (trace, extent, x, y) =>
  stretches(trace, (i) => !Number.isNaN(y(trace.value[i])))
    .map((stretch) => polyline(trace, stretch, extent, x, y))
    // A lone point would be too small to see, so it is a small ring.
    .map((points) => (points.length > 1 ? through(points) : points.length ? `${through(points)}m-1 0a1 1 0 1 0 0 -0.1` : ""))
    .join("");

/** @type {(band: {low: Trace, high: Trace}, extent: Extent, x: Scale, y: Scale) => string} */
export const bandPath = ({ low, high }, extent, x, y) =>
  stretches(low, (i) => !Number.isNaN(y(low.value[i]) + y(high.value[i])))
    .map((stretch) => [...polyline(high, stretch, extent, x, y), ...polyline(low, stretch, extent, x, y).reverse()])
    .map((points) => (points.length ? `${through(points)}Z` : ""))
    .join("");

// A spike is one pixel wide, so the pointer catches points that are this many pixels away.
export const REACH = 5;

/**
 * Returns the index of the point that the pointer means, or null if it is over a gap.
 * @type {(trace: Trace, pointer: [number, number], x: Scale, y: Scale) => number | null}
 */
export function pointAt(trace, [left, top], x, y) {
  let [best, least] = [/** @type {number | null} */ (null), Infinity];
  for (const [first, last] of stretches(trace, (i) => typeof trace.value[i] === "number")) {
    if (left < x(trace.x[first]) - REACH || left > x(trace.x[last]) + REACH) continue;
    for (let i = first; i <= last; i++) {
      const across = Math.abs(x(trace.x[i]) - left);
      // Any point within reach beats all others, and among those the height counts too.
      const distance = across <= REACH ? Math.hypot(across, y(trace.value[i]) - top || 0) : 1e9 + across;
      if (distance < least) [best, least] = [i, distance];
    }
  }
  return best;
}
