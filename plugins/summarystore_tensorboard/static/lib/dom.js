/**
 * Builds the page, and updates it in place. Every view draws through this module.
 *
 * `h` describes an element, and `render` makes an element's children match such descriptions. It
 * changes only what differs, so a view simply describes everything again when new data comes, and
 * an open menu, the focus, a scroll position and half-typed text all survive. `make` gives a real
 * element, for the few that a view keeps: its root, a canvas, a part that it renders into.
 *
 * Strings only ever become text nodes, so nothing that a log holds is parsed as HTML.
 */

const SVG = "http://www.w3.org/2000/svg";
// These are the state of a control, which an attribute would only give its first value.
const PROPERTIES = new Set(["key", "value", "checked", "indeterminate"]);

/** @type {WeakMap<Node, string>} Tells which description a rendered node stands for. */
const identities = new WeakMap();
/** @type {WeakMap<Element, Props>} Holds the props that each element was last given. */
const givenProps = new WeakMap();
/** @type {WeakMap<Element, string>} Holds the last value that reached each control. */
const givenValues = new WeakMap();

/**
 * Describes an HTML or SVG element, for `render`.
 * @param {keyof HTMLElementTagNameMap | keyof SVGElementTagNameMap} name
 * @param {Props} props Attributes, and listeners such as `onclick`. A `key` tells the element from
 *   its siblings where their order or number can change; without one, its position does.
 * @param {Child[]} children
 * @returns {Description}
 */
export function h(name, props = {}, ...children) {
  return { name, props, children };
}

/**
 * Makes a real element. As a child, it is put in place as it is, and `render` leaves its inside alone.
 * @template {keyof HTMLElementTagNameMap} Name
 * @param {Name} name
 * @param {Props} props
 * @param {Child[]} children
 */
export function make(name, props = {}, ...children) {
  const element = document.createElement(name);
  update(element, { name, props, children });
  return element;
}

/**
 * Makes the children of `parent` match `children`, and keeps every node that can be kept.
 * @param {Element} parent
 * @param {Child[]} children Lists are flattened, and what is false or empty is left out.
 */
export function render(parent, ...children) {
  const focused = document.activeElement;
  renderChildren(parent, children);
  // A browser drops the focus of an element that moves, as a row does when its table is sorted.
  if (focused !== document.activeElement && focused instanceof HTMLElement && focused.isConnected)
    focused.focus({ preventScroll: true });
}

/**
 * @param {Element} parent
 * @param {Child[]} children
 */
function renderChildren(parent, children) {
  const unused = new Map([...parent.childNodes].map((node) => [identities.get(node), node]));
  /** @type {Set<Node>} */
  const nodes = new Set();
  for (const [position, child] of flatten(children)) {
    if (child instanceof Node) {
      nodes.add(child);
      continue;
    }
    const identity =
      typeof child === "string"
        ? position
        : JSON.stringify([child.name, child.props.key ?? [position]]);
    const node = unused.get(identity) ?? create(child, parent);
    unused.delete(identity);
    identities.set(node, identity);
    if (typeof child !== "string") update(/** @type {Element} */ (node), child);
    else if (node.nodeValue !== child) node.nodeValue = child;
    nodes.add(node);
  }
  for (const node of [...parent.childNodes]) if (!nodes.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * Yields each child with its position. A child that is left out still takes up a position, so that
 * its siblings keep theirs when it appears.
 * @param {Child[]} children
 * @returns {Generator<[string, Description | Node | string]>}
 */
function* flatten(children, prefix = "") {
  for (const [n, child] of children.entries()) {
    if (Array.isArray(child)) yield* flatten(child, `${prefix}${n}.`);
    else if (child) yield [prefix + n, child];
  }
}

/**
 * @param {Description | string} child
 * @param {Element} parent
 */
function create(child, parent) {
  if (typeof child === "string") return document.createTextNode(child);
  return child.name === "svg" || parent.namespaceURI === SVG
    ? document.createElementNS(SVG, child.name)
    : document.createElement(child.name);
}

/**
 * Compares with the last description, and not with the element, so what the user did to it stays.
 * @param {Element} element
 * @param {Description} description
 */
function update(element, { props, children }) {
  const before = givenProps.get(element) ?? {};
  givenProps.set(element, props);
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (value === before[name] || PROPERTIES.has(name)) continue;
    if (name.startsWith("on")) Object.assign(element, { [name]: value || null });
    else if (value === undefined || value === false) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : String(value));
  }
  renderChildren(element, children);
  if ("checked" in props)
    Object.assign(element, { checked: props.checked, indeterminate: props.indeterminate });
  if (props.value !== undefined)
    showValue(/** @type {HTMLInputElement} */ (element), String(props.value));
}

/**
 * Gives a control its value, but never overwrites what someone is typing or choosing.
 * @param {HTMLInputElement} control
 * @param {string} value
 */
function showValue(control, value) {
  const isNew = value !== givenValues.get(control);
  const isFocused = control === document.activeElement;
  const isTyped = ["text", "search", "number"].includes(control.type);
  // An option's value follows its text until it is set, so it is set even if it looks right.
  const isDue = isTyped ? isNew && !isFocused : isNew || (!isFocused && control.value !== value);
  if (isDue) control.value = value;
  if (control.value === value) givenValues.set(control, value);
}

/**
 * Sizes a canvas for the screen's pixel density, and returns a cleared context in CSS pixels.
 * @param {HTMLCanvasElement} canvas
 * @param {number} width
 * @param {number} height
 */
export function prepareCanvas(canvas, width, height) {
  const [across, down] = [width, height].map((size) => Math.round(size * devicePixelRatio));
  if (canvas.width !== across || canvas.height !== down)
    [canvas.width, canvas.height] = [across, down];
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  return context;
}

/**
 * Calls `callback` whenever a visible element's size changes.
 * @param {Element} element
 * @param {() => void} callback
 */
export function onResize(element, callback) {
  const observer = new ResizeObserver(() => {
    if (element.clientWidth && element.clientHeight) callback();
  });
  observer.observe(element);
}

/**
 * Moves the focus to the first element within `parent` that `selector` matches.
 * @param {Element} parent
 * @param {string} selector
 */
export function focusOn(parent, selector) {
  const found = parent.querySelector(selector);
  if (found instanceof HTMLElement) found.focus({ preventScroll: true });
}
