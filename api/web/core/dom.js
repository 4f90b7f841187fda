// Every node on the page is made here, from text. Nothing is ever parsed as markup.

const SVG = "http://www.w3.org/2000/svg";
const BEAT_MS = 80;

/** What each element was last drawn from. @type {WeakMap<Node, ViewElement>} */
const drawn = new WeakMap();

/**
 * @template {HTMLElement} [T=HTMLElement]
 * @param {string} id
 * @param {new () => T} [kind]
 */
export function byId(id, kind) {
  const node = document.getElementById(id);
  if (!(node instanceof (kind ?? HTMLElement))) throw new Error(`#${id} is missing`);
  return /** @type {T} */ (node);
}

/** @type {(tag: string, attributes?: Record<string, unknown>, ...children: View[]) => ViewElement} */
export const h = (tag, attributes = {}, ...children) => [tag, attributes, ...children];

/** @param {string} name */
export const icon = (name) =>
  h("svg", { class: "icon", "aria-hidden": "true" }, h("use", { href: `web/icons.svg#${name}` }));

/** @type {(name: string, label: string, onclick: (event: MouseEvent) => unknown, more?: object) => ViewElement} */
export const iconButton = (name, label, onclick, more = {}) =>
  h("button", { type: "button", class: "bare", "aria-label": label, title: label, onclick, ...more }, icon(name));

/** @type {(label: string, onclick: (event: MouseEvent) => unknown, more?: object) => ViewElement} */
export const button = (label, onclick, more = {}) => h("button", { type: "button", onclick, ...more }, label);

/** @param {View} view */
const keyOf = (view) => (Array.isArray(view) ? view[1].key : undefined);

/**
 * Makes `views` the children of `parent` with the least change, so that a selection, the focus and scrolling stay.
 * A view with a `key` keeps its element wherever it moves, and the very view that was drawn last is skipped.
 * @param {Element} parent
 * @param {View[]} views
 */
export function patch(parent, views) {
  const wanted = new Set(views.map(keyOf)),
    keyed = new Map();
  for (const child of [...parent.children]) {
    const key = keyOf(drawn.get(child));
    if (key === undefined) continue;
    if (wanted.has(key)) keyed.set(key, child);
    else child.remove();
  }
  let next = parent.firstChild;
  for (const view of views) {
    const key = keyOf(view),
      old = drawn.get(next ?? parent);
    let node = keyed.get(key);
    if (key === undefined && next && keyOf(old) === undefined) {
      if (Array.isArray(view) ? old?.[0] === view[0] : next instanceof Text) node = next;
      else next.replaceWith((next = node = create(parent, view)));
    }
    node ??= create(parent, view);
    update(node, view);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
  while (next?.nextSibling) next.nextSibling.remove();
  next?.remove();
}

/** @type {(parent: Element, view: View) => ChildNode} */
function create(parent, view) {
  if (!Array.isArray(view)) return new Text();
  const isSvg = view[0] === "svg" || parent instanceof SVGElement;
  return isSvg ? document.createElementNS(SVG, view[0]) : document.createElement(view[0]);
}

/** @type {(node: Text | Element, view: View) => void} */
function update(node, view) {
  if (node instanceof Text) return setText(node, typeof view === "string" ? view : "");
  if (!Array.isArray(view) || drawn.get(node) === view) return;
  const [, attributes, ...children] = view,
    before = drawn.get(node)?.[1] ?? {};
  for (const name in { ...before, ...attributes }) {
    const value = attributes[name];
    if (name === "key" || value === before[name]) continue;
    if (name.startsWith("on")) Object.assign(node, { [name]: value });
    else if (value === false || value == null) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : String(value));
  }
  drawn.set(node, view);
  patch(node, children);
}

/** Replaces only what differs, since a selection survives in the rest. @type {(node: Text, text: string) => void} */
function setText(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = text.startsWith(old) ? old.length : 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

/** @type {(schedule: (run: () => void) => unknown) => (draw: () => void) => () => void} */
const oncePer = (schedule) => (draw) => {
  let waiting = false;
  return () => {
    if (!waiting) schedule(() => ((waiting = false), draw()));
    waiting = true;
  };
};

export const oncePerFrame = oncePer((run) => requestAnimationFrame(run));

/** For what each token changes: a frame costs more as the page grows, and the CPU may be the model's. */
export const oncePerBeat = oncePer((run) =>
  // All that wait for a beat share its frame.
  setTimeout(() => requestAnimationFrame(run), BEAT_MS - (performance.now() % BEAT_MS)),
);

/** Firefox has no `field-sizing`. @param {HTMLTextAreaElement} field */
export function fitHeight(field) {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight + field.offsetHeight - field.clientHeight}px`;
}

/** Safari ends a composition before its last key, which only the code 229 gives away. @param {KeyboardEvent} event */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** A phone has no Shift+Enter, so there Enter starts a new line. @param {KeyboardEvent} event */
export function isSendKey(event) {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return false;
  return event.ctrlKey || event.metaKey || !hasTouchKeyboard();
}

export const hasTouchKeyboard = () => matchMedia("(pointer: coarse)").matches;
