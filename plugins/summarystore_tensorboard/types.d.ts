/** What the routes answer, and what the modules pass each other. Steps are decimal strings. */

type Params = Record<string, string | number | null | undefined>;

/** The view, as the URL holds it. */
type State = Partial<
  Record<
    | "run"
    | "tag"
    | "view"
    | "step"
    | "attempt"
    | "filter"
    | "range"
    | "axes"
    | "at"
    | "cell"
    | "zoom"
    | "scale"
    | "part"
    | "vs_run"
    | "vs_tag"
    | "vs_step"
    | "search"
    | "scope"
    | "size"
    | "open"
    | "item"
    | "name",
    string
  >
>;

interface Log {
  logdirs: string[];
  problems: string[];
  runs: Run[];
}

interface Run {
  label: string;
  name: string;
  logdir: string;
  version: string;
  nonfinite: Summary[];
  nonfiniteCount: number;
  losses: Loss[];
  lossCount: number;
}

interface Loss {
  file: string;
  start: number | null;
  end: number | null;
  reason: string;
  tag: string | null;
  step: string | null;
}

interface Tag {
  name: string;
  kind: string;
  count: number;
  repeated: number;
  nonfinite: number;
  /** Changes whenever the tag is written to. */
  stamp: string;
}

interface Summary {
  id: string;
  run: string;
  tag: string;
  step: string;
  attempt: number;
  attempts: number;
  kind: string;
  shape: number[];
  dtype: string;
  numeric: boolean;
  batch: boolean;
  count: number;
  complete: boolean;
  wallTime: number | null;
  attrs: Record<string, unknown>;
  stats: Stats | null;
}

interface Stats {
  min: string | null;
  max: string | null;
  mean: string | null;
  nanCount: number;
  infCount: number;
  firstNonfinite: number[] | null;
}

interface Cell {
  step: string;
  flags: number;
  min?: number;
  max?: number;
  mean?: number;
}

type HealthRow = (Cell | null)[];

interface Latest {
  shape: number[];
  dtype: string;
  cell: Cell | null;
}

interface Health {
  first: string[];
  last: string[];
  rows: HealthRow[];
}

interface SliceFacts {
  size: number;
  nanCount: number;
  infCount: number;
  finite: null | {
    min: number;
    max: number;
    mean: number;
    std: number;
    limit: number;
    sampled: number | null;
    histogram: { low: number; high: number; counts: number[] };
  };
}

interface ListedItem {
  id: string;
  tag: string;
  step: string;
  attempt: number;
  attempts: number;
  item: number;
  name: string | null;
  flags: number;
  inline: string | null;
}

interface Item {
  summary: Summary;
  item: number;
  name: string | null;
}

interface Preview {
  name: string;
  type: string;
  sizeBytes: number;
  truncated: boolean;
  text?: string;
  hex?: string;
}

/** Everything that a view needs to draw one state. */
interface Scene {
  state: State;
  runs: Run[];
  run: Run;
  tags: Tag[];
  tag?: Tag;
  steps: import("./static/lib/steps.js").Steps;
  /** The one of `steps` that is shown. */
  step: string;
  /** The summary at `step`, if one tag or item is open. */
  summary?: Summary;
  item?: Item;
}

/** How to get what is on screen out of the tab. */
interface Takeaway {
  downloads?: { label: string; url: string }[];
  python?: string;
  command?: string;
}

interface View {
  element: HTMLElement;
  /** Resolves once the scene is drawn. Calls never overlap. */
  update(scene: Scene): Promise<Takeaway>;
  /** Gets the keys that no control took, and says whether it used one. */
  onKey?(event: KeyboardEvent): boolean;
}

/** Half-open ranges of panels, rows and columns. */
type Region = [[number, number], [number, number], [number, number]];
