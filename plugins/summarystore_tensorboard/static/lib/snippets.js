/** The Python line and the shell command that fetch what is on screen. */

/**
 * @param {Run} run
 * @param {string} [call] What follows the reader.
 */
export function readerLine(run, call = "") {
  return `ss.Reader(${literal(run.logdir)})${call}`;
}

/**
 * An expression for a summary.
 * @param {Run[]} runs
 * @param {Summary} summary
 */
export function summaryLine(runs, { run: label, tag, step, attempt, attempts }) {
  const run = /** @type {Run} */ (runs.find((each) => each.label === label));
  return readerLine(
    run,
    attempt === attempts - 1
      ? `.get(${literal(tag)}, ${step}, run=${literal(run.name)})`
      : `.summaries(${literal(run.name)}, ${literal(tag)}, ${step})[${attempt}]`,
  );
}

/**
 * @param {Run} run
 * @param {string[]} tags None means all.
 * @param {string} [step]
 */
export function extractCommand(run, tags, step) {
  const options = [["run", run.name], ...tags.map((tag) => ["tag", tag])];
  const words = options.map(([option, name]) => `--${option}=${quoted(unglobbed(name))}`);
  if (step !== undefined) words.push(`--steps=${step}`);
  return ["summarystore extract", quoted(run.logdir), "extracted", ...words].join(" ");
}

/** @param {string} text Every JSON string is also a Python string. */
export function literal(text) {
  return JSON.stringify(text);
}

/** @param {string} name The command takes patterns, in which these characters are special. */
function unglobbed(name) {
  return name.replace(/[*?[]/g, "[$&]");
}

/** @param {string} word */
function quoted(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}
