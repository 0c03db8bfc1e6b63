/**
 * Says which part of the log a view shows, and spells that for the routes, Python and the shell.
 *
 * A `LogSelection` has the fields of `ss.Selection`. A view narrows the scene's selection once,
 * fetches its data with `params()`, and offers `python()` and `extract()` of the same object. What
 * is copied therefore cannot drift from what is on screen.
 */

export class LogSelection {
  /** @param {SelectionFields} fields */
  constructor(fields) {
    this.fields = fields;
  }

  /**
   * Returns the selection of one summary, as nearly as the filters can say it. They cannot tell
   * apart the writes that one job made at the same step and layer, except for the last.
   * @param {Run[]} runs
   * @param {Summary} summary
   */
  static of(runs, { run, tag, step, layer, job, abandoned, attempt, repeats }) {
    return new LogSelection({
      runs: runs.filter(({ label }) => label === run),
      tags: [tag],
      steps: [step, step],
      at: layer ?? undefined,
      current: !abandoned,
      job: abandoned ? job : undefined,
      latest: repeats.length > 1 && attempt === repeats.at(-1),
    });
  }

  /**
   * Returns a copy with some fields changed.
   * @param {Partial<SelectionFields>} changes
   */
  with(changes) {
    return new LogSelection({ ...this.fields, ...changes });
  }

  /** Splits the selection by log directory, since a reader or a command opens only one. */
  byLogdir() {
    const { runs } = this.fields;
    return [...new Set(runs.map(({ logdir }) => logdir))].map((path) =>
      this.with({ runs: runs.filter(({ logdir }) => logdir === path) }),
    );
  }

  /**
   * Returns the parameters that ask a route for this selection, of its first run.
   * @returns {Params}
   */
  params() {
    const { runs, tags, steps, at, current, search, where, sort, descending, top } = this.fields;
    const words = where?.flatMap(({ field, operator, value }) => [field, operator, value]);
    return {
      run: runs[0].label,
      ...(tags?.length === 1 ? { tag: tags[0] } : { tags: tags && JSON.stringify(tags) }),
      from: steps?.[0],
      to: steps?.[1],
      layer: at,
      current: current ? "" : undefined,
      search,
      where: words?.length ? JSON.stringify(words) : undefined,
      sort,
      descending: descending ? "" : undefined,
      top,
    };
  }

  /** Returns the Python expression that opens the log. */
  reader() {
    return `ss.Reader(${literal(this.fields.runs[0].logdir)})`;
  }

  /**
   * Returns a call of one of the reader's methods with this selection.
   * @param {string} method Such as "statistics".
   * @param {Record<string, string | undefined>} [more] Further keywords, with Python as values.
   */
  python(method, more = {}) {
    const { runs, tags, steps, at, current, job } = this.fields;
    const [first, last] = steps ?? [];
    return `${this.reader()}.${method}(${keywords({
      tag: tags && oneOrList(tags),
      run: oneOrList(runs.map(({ name }) => name)),
      steps: first === last ? first : `range(${first}, ${BigInt(last ?? 0) + 1n})`,
      at: at?.includes(",") ? `(${at})` : at,
      current: this.wasRestarted ? (current ? "True" : "False") : undefined,
      job: job && literal(job),
      ...more,
    })})`;
  }

  /** Whether it searches, filters, sorts or limits items. */
  get choosesItems() {
    const { search, where, sort, top } = this.fields;
    return Boolean(search || where?.length || sort || top);
  }

  /** Returns the Python for a data frame with a row for each of the chosen items, in their order. */
  pythonTable() {
    if (!this.choosesItems) return `pd.DataFrame(${this.python("table")})`;
    const { search, where, sort, descending, top } = this.fields;
    const choice = keywords({
      search: search && literal(search),
      where: where?.length ? literal(whereText(where)) : undefined,
      sort: sort && literal(sort),
      descending: descending ? "True" : undefined,
      top: top?.toString(),
    });
    return `pd.DataFrame(t := ${this.python("table")}).iloc[ss.Selection(${choice}).choose_items(t)]`;
  }

  /** Returns the command that extracts the selection, into a folder that is named after it. */
  extract() {
    const { runs, at, current, job, latest, search, where, sort, descending, top } = this.fields;
    const source = quoted(runs[0].logdir);
    const flags = this.flags({
      at,
      current: current && this.wasRestarted,
      job,
      latest,
      search,
      where: where?.length ? whereText(where) : undefined,
      sort,
      descending,
      top: top?.toString(),
    });
    // `extract` adds to a folder, so two selections that shared one would be mixed up in it.
    const subject = this.fields.tags?.length === 1 ? this.fields.tags[0] : runs[0].name;
    const words = ["extracted", ...(subject.match(/[A-Za-z0-9]+/g) ?? []).slice(-3)];
    const folder = [...words.map((word) => word.slice(0, 24)), digest(source + flags)].join("-");
    return `summarystore extract ${source} ${folder} ${flags}`;
  }

  /**
   * Returns a command that answers a question about the current job, such as `runs` or `check`.
   * @param {string} name
   * @param {Flags} [more]
   */
  command(name, more = {}) {
    const { runs, current } = this.fields;
    const flags = this.flags({ "all-jobs": !current && this.wasRestarted, ...more });
    return `summarystore ${name} ${quoted(runs[0].logdir)} ${flags}`.trim();
  }

  /** @private */
  get wasRestarted() {
    return this.fields.runs.some((run) => run.abandoned > 0);
  }

  /**
   * @private
   * @param {Flags} more
   */
  flags(more) {
    const { runs, tags, steps } = this.fields;
    const [first, last] = steps ?? [];
    return flagsText({
      run: runs.map(({ name }) => unglobbed(name)),
      tag: tags?.map(unglobbed),
      steps: first === last ? first : `${first}:${BigInt(last ?? 0) + 1n}`,
      live: runs.some(({ end }) => end === "writing" || end === "unfinished"),
      ...more,
    });
  }
}

/**
 * Returns the Python expression for a summary.
 * @param {Run[]} runs
 * @param {Summary} summary
 */
export function summaryPython(runs, summary) {
  const { step, attempt, repeats, abandoned } = summary;
  const selection = LogSelection.of(runs, summary);
  if (attempt === repeats.at(-1) && !abandoned)
    return selection.python("get", { steps: undefined, step });
  // `attempt` counts among all the writes of the step, whatever their layer and job.
  const ofStep = selection.with({ at: undefined, job: undefined, current: false });
  return `${ofStep.python("summaries")}[${attempt}]`;
}

/**
 * Returns the Python line and the command that give the scene's summary, or one item of its batch.
 * @param {Pick<Scene, "runs" | "summary">} scene
 * @param {number} [item]
 * @param {string | null} [name] The item's name, which is surer than its position.
 * @returns {Takeaway}
 */
export function summaryTakeaway({ runs, summary }, item, name) {
  if (!summary) return {};
  const isOfBatch = summary.batch && item !== undefined;
  const where = name
    ? [{ field: "name", operator: "==", value: name, isText: true }]
    : isOfBatch
      ? [{ field: "item", operator: "==", value: String(item), isText: false }]
      : [];
  return {
    python: `${summaryPython(runs, summary)}.read(${isOfBatch ? item : ""})`,
    command: LogSelection.of(runs, summary).with({ where }).extract(),
  };
}

/**
 * Spells a string for Python, in which every JSON string is valid too.
 * @param {string} text
 */
export function literal(text) {
  return JSON.stringify(text);
}

/** @param {string[]} names */
function oneOrList(names) {
  return names.length === 1 ? literal(names[0]) : `[${names.map(literal).join(", ")}]`;
}

/**
 * Spells Python's keyword arguments, without those that are undefined.
 * @param {Record<string, string | undefined>} values
 */
export function keywords(values) {
  const given = Object.entries(values).filter(([, value]) => value !== undefined);
  return given.map(([name, value]) => `${name}=${value}`).join(", ");
}

/**
 * Spells conditions as `where` and `--where` take them.
 * @param {Condition[]} conditions
 */
function whereText(conditions) {
  const parts = conditions.map(({ field, operator, value, isText }) => {
    const name = /[\s"'`<>=!]/.test(field) ? `\`${field.replaceAll("`", "``")}\`` : field;
    return `${name} ${operator} ${isText ? literal(value) : value}`;
  });
  return parts.join(" and ");
}

/**
 * Spells a command's flags. A list repeats its flag, and what is false or undefined is left out.
 * @param {Flags} flags
 */
export function flagsText(flags) {
  const words = Object.entries(flags).flatMap(([name, value]) =>
    value === true ? `--${name}` : [value || []].flat().map((each) => `--${name}=${quoted(each)}`),
  );
  return words.join(" ");
}

/**
 * Escapes a name for the commands, which take it as a glob.
 * @param {string} name
 */
export function unglobbed(name) {
  return name.replace(/[*?[]/g, "[$&]");
}

/**
 * Quotes a word for the shell, if it needs that.
 * @param {string} word
 */
export function quoted(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

/**
 * Returns a short hash, by FNV-1a. A page that is served over plain HTTP has no `crypto.subtle`.
 * @param {string} text
 */
function digest(text) {
  let hash = 0x811c9dc5;
  for (const byte of new TextEncoder().encode(text)) hash = Math.imul(hash ^ byte, 0x01000193);
  return (hash >>> 0).toString(16).padStart(8, "0");
}
