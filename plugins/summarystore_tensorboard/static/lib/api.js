/** Fetches from the plugin's routes, remembers recent answers, and keeps slow work from piling up. */

const MAX_REMEMBERED = 128;

/** @type {Map<string, Promise<any>>} */
const remembered = new Map();

/**
 * Returns the address of a route.
 * @param {string} route
 * @param {Params} params Those without a value are left out.
 */
export function urlOf(route, params = {}) {
  const url = new URL(`../../api/${route}`, import.meta.url);
  for (const [key, value] of Object.entries(params)) {
    if (value !== undefined && value !== null) url.searchParams.set(key, String(value));
  }
  return url.href;
}

/**
 * Returns the parameters that name a summary.
 * @param {Write & Partial<Summary>} summary
 * @returns {Params}
 */
export function refer({ run, tag, step, layer, attempt, id, onlyItem }, prefix = "") {
  const entries = Object.entries({ run, tag, step, layer, attempt, id, only_item: onlyItem });
  return Object.fromEntries(entries.map(([key, value]) => [prefix + key, value]));
}

/**
 * Fetches an address. If the server refuses, this rejects with the server's own explanation.
 * @param {string} url
 */
export async function request(url) {
  const response = await fetch(url).catch(() => {
    throw new Error("TensorBoard is not answering. Is it still running?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

/**
 * Returns a route's JSON, from memory if it was asked for lately.
 * @param {string} route
 * @param {Params} params
 * @param {string} [stamp] It changes whenever the answer may. A summary's id in `params` does too.
 * @returns {Promise<any>}
 */
export function get(route, params, stamp = "") {
  const url = urlOf(route, params);
  const key = `${stamp} ${url}`;
  const answer = remembered.get(key) ?? request(url).then((response) => response.json());
  remembered.delete(key);
  remembered.set(key, answer);
  answer.catch(() => remembered.delete(key));
  if (remembered.size > MAX_REMEMBERED) remembered.delete([...remembered.keys()][0]);
  return answer;
}

/**
 * Fetches part of a slice, with each block of rows and columns shrunk to one float.
 * @param {Params} slice
 * @param {Region} region
 * @param {number[]} block
 */
export async function getWindow(slice, region, block) {
  const params = { ...slice, region: region.map((r) => r.join(":")).join(), block: block.join() };
  const response = await request(urlOf("window", params));
  const Floats = response.headers.get("X-Dtype") === "float64" ? Float64Array : Float32Array;
  return new Floats(await response.arrayBuffer());
}

/** @type {Tools["read"]} */
export async function readArray(summary, { item, member, index } = {}) {
  const response = await request(urlOf("floats", { ...refer(summary), item, member, index }));
  const shape = JSON.parse(response.headers.get("X-Shape") ?? "[]");
  return { shape, values: new Float64Array(await response.arrayBuffer()) };
}

/**
 * Wraps a job so that runs never overlap: calls made during one become a single run after it.
 * @param {() => Promise<void>} job
 */
export function serially(job) {
  /** @type {Promise<void> | null} */
  let running = null;
  let wanted = false;
  async function drain() {
    try {
      while (wanted) {
        wanted = false;
        await job();
      }
    } finally {
      running = null;
    }
  }
  return () => {
    wanted = true;
    return (running ??= drain());
  };
}

/** @param {number} milliseconds */
export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

/**
 * Returns the message to show for an error.
 * @param {unknown} error
 */
export function explain(error) {
  return error instanceof Error ? error.message : String(error);
}
