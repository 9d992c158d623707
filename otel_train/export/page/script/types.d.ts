// The JSON of runs.json and report.json, as far as the page reads it. Times are Unix seconds.

/** Strict JSON spells a number that is not finite as "NaN", "Infinity" or "-Infinity". */
type Value = number | string | null;

interface Finding {
  kind: string;
  number: number;
  severity: "notice" | "warning" | "critical";
  ranks: number[];
  summary: string;
  where: string | null;
  evidence: string[];
  advice: string;
  stacks: Record<string, string[]>;
  step: number | null;
  since: number;
  ended: number | null;
  outcome: string | null;
}

interface Summary {
  id: string;
  run: string;
  run_id: string;
  outcome: "running" | "complete" | "failed" | "stopped" | "unknown";
  began: number;
  updated: number;
  step: number | null;
  rank_count: number;
  finding: Finding | null;
  is_served?: boolean;
}

interface Account extends Summary {
  command: string | null;
  hosts: string[];
  findings: Finding[];
  stage_seconds: Record<string, number>;
  ranks: Rank[];
  curves: Curve[];
  curve_ranks: number;
  problems: string[];
}

interface Rank {
  /** The command that started the ranks is -1. */
  rank: number;
  host: string | null;
  state: string;
  stage: string | null;
  step: number | null;
  progress: number | null;
  eta_seconds: number | null;
  loss: Value;
  tokens_per_second: number | null;
  steps_per_second: number | null;
  gpu_allocated_bytes: number | null;
  gpu_peak_bytes: number | null;
  gpu_limit_bytes: number | null;
  host_resident_bytes: number | null;
  restarts: number | null;
  stalled_seconds: number | null;
  waiting: boolean;
  at_fault_in: string[];
  stack: string[];
  problem: string | null;
  section_seconds: Record<string, number | undefined>;
}

interface Points {
  time: number[];
  step: (number | null)[];
}

interface Band extends Points {
  low: Value[];
  middle: Value[];
  high: Value[];
  high_rank: (number | null)[];
  high_step: (number | null)[];
}

interface Curve {
  name: string;
  title: string;
  unit: "bytes" | "";
  lines: (Points & { rank: number; value: Value[] })[];
  band: Band | null;
  nonfinite: { rank: number; time: number; step: number | null }[];
}

interface RunList {
  time: number;
  files_skipped: number;
  runs: Summary[];
}

interface RunReport {
  time: number;
  runs: Account[];
}

// What the charts make of that JSON.

/** "elapsed" is the time since each run's own start. */
type Axis = "step" | "time" | "elapsed";
type Extent = [number, number];

interface Trace {
  label: string;
  colour: string;
  /** The place of each point on the axis. It is NaN if the point has none. */
  x: number[];
  value: Value[];
  isEdge: boolean;
  /** The indices of the points that are not joined to the one before. */
  breaks: Set<number>;
  /** Says where the point with this index is from. */
  origin(index: number): string;
}

interface Plot {
  title: string;
  unit: "bytes" | "";
  fromZero: boolean;
  traces: Trace[];
  bands: { low: Trace; high: Trace }[];
  nonfinite: { x: number; text: string }[];
}

interface Incident {
  label: string;
  extent: Extent;
}

/** What all charts of a group have in common. */
interface Frame {
  axis: Axis;
  extent: Extent;
  incidents: Incident[];
}

interface Tick {
  value: number;
  text: string;
}

/** Maps a value to a pixel. It gives NaN for a value that it cannot show. */
type Scale = (value: Value) => number;
