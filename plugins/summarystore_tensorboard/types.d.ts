/** These types say what the routes answer, and what the modules pass each other. Steps are strings. */

/** This is what `h` returns, and what `render` turns into an element. */
interface Description {
  name: string;
  props: Props;
  children: Child[];
}

type Child = Description | Node | string | false | null | undefined | Child[];
type Props = Record<string, string | number | boolean | undefined | ((event: any) => void)>;

/** An entry of a menu is its value, or its value and the text to show for it. */
type Option = string | [value: string, text: string];

/** These are the fields of `ss.Selection`. One that is left out lets everything through. */
interface SelectionFields {
  runs: Run[];
  /** Tags are exact names here, and never globs. */
  tags?: string[];
  /** Both ends are included. */
  steps?: [first: string, last: string];
  /** This is a layer, such as "3" or "3,1". */
  at?: string;
  current: boolean;
  job?: string;
  latest?: boolean;
  search?: string;
  where?: Condition[];
  sort?: string;
  descending?: boolean;
  top?: number;
}

interface Condition {
  field: string;
  operator: string;
  value: string;
  isText: boolean;
}

/** A command's flags are keyed by their names, without the dashes. */
type Flags = Record<string, string | string[] | boolean | undefined>;

/** A place is a view of a whole run, or of several. */
interface Place {
  title: string;
  module: string;
  ofOneRun: boolean;
  listsFindings?: boolean;
}

type Params = Record<string, string | number | null | undefined>;

/** The state is the view, as the URL holds it. */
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
    | "vs_layer"
    | "vs_step"
    | "diff_step"
    | "rename"
    | "exclude"
    | "rtol"
    | "atol"
    | "search"
    | "scope"
    | "size"
    | "open"
    | "item"
    | "name"
    | "layer"
    | "measure"
    | "abandoned"
    | "log"
    | "x"
    | "runs"
    | "picks"
    | "metric"
    | "metrics"
    | "sort"
    | "descending"
    | "where"
    | "top"
    | "write"
    | "levels"
    | "frame"
    | "hide",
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
  end: "finished" | "writing" | "broken" | "unfinished";
  /** This is what is missing at an end that is not being written to. */
  heldBack: Loss[];
  /** A restart has abandoned this many writes. */
  abandoned: number;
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
  /** If so, its writes have `at`. */
  layered: boolean;
  /** If so, it has rows of statistics. */
  watched: boolean;
  curves: string[];
  /** If so, an installed package has a view for its kind. */
  hasView: boolean;
  /** It changes whenever the tag is written to. */
  stamp: string;
}

/** These members name one write of a tag. `refer` turns them into a route's parameters. */
interface Write {
  id: string;
  run: string;
  tag: string;
  step: string;
  attempt: number;
  attempts: number;
  /** This is its `at`, such as "3" or "3,1". */
  layer: string | null;
  abandoned: boolean;
  kind: string;
  batch: boolean;
}

interface Summary extends Write {
  /** These are the layers that its step has. */
  layers: string[];
  /** These are the attempts that wrote its step and layer, with or without the abandoned ones. */
  repeats: number[];
  job: string;
  /** These are the names of a small batch of tensors. */
  names: (string | null)[] | null;
  /** These are the names of its further arrays. */
  arrays: string[];
  /** If items have their own sizes, `shape` describes this one. */
  onlyItem: number | null;
  shape: number[];
  dtype: string;
  numeric: boolean;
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
  /** This is the column's write that is furthest above its own layer's median magnitude. */
  rise?: { step: string; layer: string; factor: number };
}

type HealthRow = (Cell | null)[];

interface Latest {
  shape: number[];
  dtype: string;
  cell: Cell | null;
}

interface Columns {
  first: string[];
  last: string[];
}

interface Health extends Columns {
  rows: HealthRow[];
}

interface SliceFacts {
  size: number;
  nanCount: number;
  infCount: number;
  lostCount: number;
  finite: null | {
    min: number;
    max: number;
    mean: number;
    std: number;
    /** Integers have their figures here too, with every digit. */
    exact: Record<"min" | "max" | "mean", string> | null;
    limit: number;
    sampled: number | null;
    histogram: { low: number; high: number; counts: number[] };
  };
}

interface ListedItem extends Write {
  item: number;
  name: string | null;
  /** This is the shape of its whole batch. */
  shape: number[];
  /** A small tensor has its values here, spelled out. */
  values: string | null;
  /** A picture has it if its batch has statistics. */
  range: ValueRange | null;
  flags: number;
  fields: Fields;
  inline: string | null;
  overlaid: boolean;
}

interface Item {
  summary: Summary;
  item: number;
  name: string | null;
  extension: string;
  fields: Fields;
}

type Fields = [name: string, exact: string][];

interface Counterpart {
  summary: Summary;
  item: number;
  /** The two subtract truly in this dtype. */
  dtype: string | null;
}

interface ValueRange {
  /** These values are black and white, unless others are chosen. */
  levels: number[];
  /** These are the least and the greatest finite value. */
  extremes: number[] | null;
}

interface Drawing extends ValueRange {
  frames: number | null;
  fps: number | null;
}

interface Curve {
  tag: string;
  name: string;
  job: number | null;
  abandoned: boolean;
  count: number;
  steps: string[];
  /** Steps are damaged before each of these points, so no line leads to it. */
  gaps: number[];
  seconds: number[];
  values: string[];
}

interface Sweep {
  curves: string[];
  metrics: string[];
  runs: SweepRow[];
}

interface SweepRow {
  label: string;
  settings: Record<string, string>;
  /** Each metric has its "last", "min" and "max", and its last "step". */
  results: (Record<string, string> | null)[];
}

/** This sums up a check of a run. `version` is the run's, as it was when it was checked. */
interface Verdict {
  version: string;
  count: number;
  /** These are the counts by rule. */
  rules: Record<string, number>;
  tooShort: boolean;
}

/** This stands for an answer that the server could not give. */
interface Refusal {
  refusal: string;
  version?: undefined;
}

interface Findings extends Verdict {
  lastStep: string;
  findings: Finding[];
  /** These are where the jobs that a restart abandoned had a NaN or Inf. */
  abandoned: FindingPlace[];
}

interface FindingPlace {
  tag: string;
  layer: string | null;
  step: string;
  /** Of a NaN or Inf, these are the write that holds it and those tied with it. */
  nonfinite?: Summary[];
  nonfiniteCount?: number;
}

/** This is an `ss.Finding`. Only the rule "nonfinite" has `growth`. */
interface Finding extends FindingPlace {
  rule: string;
  end: string | null;
  message: string;
  also: [tag: string, layer: string | null][];
  /** These are the kept trees that look like the step's inputs, with their top-level keys. */
  inputs: { tag: string; parts: string[] }[];
  growth?: FindingPlace | null;
}

/** This is a stretch of steps at one place, where a finding began, was prepared or also showed. */
interface Mark extends FindingPlace {
  run: string;
  number: number;
  rule: string;
  role: "origin" | "before" | "also";
  end: string | null;
  title: string;
}

/** This is an `ss.ComparedWrite`, or if `count` is not 0, an `ss.Difference`. */
interface ComparedWrite extends FindingPlace {
  tagA: string;
  layerA: string | null;
  relative: string | null;
  count: number;
  maxAbs?: string;
  index?: number[] | null;
  detail?: string;
  /** These count the step's earlier writes of its place in A, its place in B, and its tag in B. */
  repeats?: number[];
}

interface JumpSearch {
  jump: ComparedWrite | null;
  first: ComparedWrite | null;
  /** This is the step of the jump, or else of the first difference, or else the first. */
  step: string;
  /** This is set if the search gave up before the runs ended. */
  stoppedAt: string | null;
  compared: number;
  lossCount: number;
  settings: DifferingSetting[];
}

interface DifferingSetting {
  name: string;
  a: string | null;
  b: string | null;
}

interface StepErrors {
  step: string;
  writes: ComparedWrite[];
  byStatistics: number;
  lossCount: number;
  onlyA: { tags: string[]; count: number };
  onlyB: { tags: string[]; count: number };
}

interface Preview {
  name: string;
  /** This is the item's own name, with its folders. */
  path: string | null;
  extension: string;
  fields: Fields;
  type: string;
  sizeBytes: number;
  truncated: boolean;
  text?: string;
  hex?: string;
}

/** A scene is everything that a view needs to draw one state. */
interface Scene {
  state: State;
  runs: Run[];
  run: Run;
  tags: Tag[];
  tag?: Tag;
  steps: import("./static/lib/steps.js").Steps;
  /** It is set unless one tag or item is open. */
  place?: Place;
  /** It has the run, the tag and whether abandoned steps are left out. A view narrows it further. */
  selection: import("./static/lib/selection.js").LogSelection;
  /** This is the one of `steps` that is shown. */
  step: string;
  /** This is the current job's last step, which is shown while the state names none. */
  newest: string;
  /** This is the state's step, if only an abandoned job wrote it. */
  abandonedStep?: string;
  /** This is the summary at `step`, if one tag or item is open. */
  summary?: Summary;
  item?: Item;
}

/** A takeaway says how to get what is on screen out of the tab. */
interface Takeaway {
  downloads?: Download[];
  python?: string;
  command?: string;
}

interface Download {
  label: string;
  url: string;
  /** These are offered if the data turns out to be damaged. */
  instead?: Download[];
}

/** A view's constructor gets these. */
interface Tools {
  /** Reads a summary's array or its `member`, whole or for one `item`, and of that an `index`. */
  read(
    summary: Summary,
    part?: { item?: number; member?: string; index?: string },
  ): Promise<{ shape: number[]; values: Float64Array }>;
  /** Changes keys of the state, and so of the link; `undefined` removes one. */
  change(changes: Record<string, string | undefined>): void;
}

interface View {
  element: HTMLElement;
  /** Resolves once the scene is drawn. Calls never overlap. */
  update(scene: Scene): Promise<Takeaway | void>;
  /** Gets the keys that no control took, and says whether it used one. */
  onKey?(event: KeyboardEvent): boolean;
}

/** A source is the slice of an array that a heatmap shows. */
interface Source {
  /** They name the array, and what is subtracted from it. */
  params: Params;
  arrangement: import("./static/tensor/arrangement.js").Arrangement;
  /** If so, only one part of each value is drawn. */
  isComplex: boolean;
  /** It says whether the slice has holes. */
  damaged: Promise<boolean>;
}

/** A region is a half-open range each of panels, rows and columns. */
type Region = [[number, number], [number, number], [number, number]];
