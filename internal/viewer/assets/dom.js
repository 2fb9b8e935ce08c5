// Builds elements. Recorded text is untrusted: a string child always becomes a
// text node, and no module parses markup.

function build(element, classes, props, children) {
  if (classes.length) element.setAttribute("class", classes.join(" "));
  if (props?.constructor !== Object) return fill(element, props, children);
  for (const [name, value] of Object.entries(props)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else element.setAttribute(name, value);
  }
  return fill(element, children);
}

/** h("a.quiet", {href}, ...children). The properties are optional, so never pass recorded JSON that may be an object. */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag || "div"), classes, props, children);
}

/** Like h, for SVG. */
export function svg(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, props, children);
}

/** Replaces an element's children. Lists are flattened; null, false and "" are left out. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false && child !== "") element.append(child);
  }
  return element;
}

const drawn = new WeakMap();

/** Fills an element with draw(data), unless it shows the same data already, so that a refresh keeps focus and folds. */
export function redraw(element, data, draw) {
  const signature = JSON.stringify(data);
  if (drawn.get(element) !== signature) fill(element, draw(data));
  drawn.set(element, signature);
  return element;
}

/** A fold whose body is made when it is first opened. Its name tells it from its neighbours, as place.js needs. */
export function fold(selector, summary, body, open = false, name = [summary].flat()[0]) {
  const content = h(".fold-body", open && body());
  const ontoggle = () => content.firstChild || fill(content, body());
  return h(`details.fold${selector}`, { open, ontoggle, "data-fold": name.textContent ?? name }, h("summary", summary), content);
}

/** Gives any element a fold's name and `open` property. It holds draw(open). */
export function unfoldable(element, name, draw) {
  let open;
  Object.defineProperty(element, "open", { get: () => open, set: (value) => fill(element, draw((open = value))) });
  element.dataset.fold = name;
  element.open = false;
  return element;
}

export const pill = (kind, label = kind) => h("span.pill", { "data-kind": kind }, label);

export const empty = (title, ...advice) => h(".empty", h("h2", title), h("p", advice));

export const percent = (share) => `${(100 * share).toFixed(3)}%`;

/** Marks the one element of a list that the keyboard acts on. */
export function markCurrent(container, element) {
  for (const old of container.querySelectorAll("[data-current]")) old.removeAttribute("data-current");
  element?.setAttribute("data-current", "");
}

const drawers = new WeakMap();
const nearScreen = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) if (isIntersecting) nearScreen.unobserve(target), drawers.get(target)();
}, { scrollMargin: "400px" });

/** Fills an element with what draw returns or promises, once it comes near the screen. */
export function lazily(element, draw) {
  drawers.set(element, async () => fill(element, await draw()));
  nearScreen.observe(element);
  return element;
}

/** Returns the item that is `by` places from the current one, stopping at the ends. */
export function step(items, current, by) {
  return items[Math.max(0, Math.min(items.length - 1, items.indexOf(current) + by))];
}

let toastTimer;

export function toast(...message) {
  const element = fill(document.getElementById("toast"), message);
  element.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (element.hidden = true), 2000 + 40 * element.textContent.length);
}

export async function copy(text, hint = "") {
  try {
    await navigator.clipboard.writeText(text);
    toast("Copied ", h("code", text), hint && h("p", hint));
  } catch {
    prompt(`Copy this. ${hint}`, text);
  }
}
