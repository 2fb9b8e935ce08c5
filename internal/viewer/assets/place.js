// Keeps the reader's place, and what the reader has unfolded, while a part of the page is drawn again.
//
// An element that can be unfolded has a data-fold, which names it, and an `open` property.

const PLACES = "[data-fold], [data-id], [data-node], [data-at], tbody tr";

/** The elements that match, each by a name that it also has in the next drawing. */
function named(root, selector) {
  const elements = new Map();
  const counts = new Map();
  for (const element of root.querySelectorAll(selector)) {
    const { fold, id, node, at } = element.dataset;
    const name = JSON.stringify([element.tagName, element.closest("[data-node]")?.dataset.node, fold, id, node, at]);
    counts.set(name, (counts.get(name) ?? 0) + 1);
    elements.set(name + counts.get(name), element);
  }
  return elements;
}

/** The innermost place at the top of what a scroller shows. */
function topPlace(scroller) {
  const { left, top, width } = scroller.getBoundingClientRect();
  for (let below = 4; below < 200; below += 16) {
    const place = document.elementFromPoint(left + width / 2, top + below)?.closest(PLACES);
    if (place && scroller.contains(place)) return place;
  }
  return null;
}

/** Calls draw, which changes what is in a scroller. Afterwards the same things are open, and in the same place on the screen. */
export function keepingPlace(scroller, draw) {
  const wasOpen = new Map([...named(scroller, "[data-fold]")].map(([name, element]) => [name, element.open]));
  const { scrollTop } = scroller;
  const place = scrollTop > 0 && topPlace(scroller);
  const placeName = place && [...named(scroller, PLACES)].find(([, element]) => element === place)[0];
  const placeTop = place && place.getBoundingClientRect().top;

  draw();

  // What is opened may hold more to open.
  for (let changed = true; changed;) {
    changed = false;
    for (const [name, element] of named(scroller, "[data-fold]")) {
      if (!wasOpen.has(name) || wasOpen.get(name) === element.open) continue;
      element.open = wasOpen.get(name);
      element.dispatchEvent(new Event("toggle"));
      changed = true;
    }
  }
  const again = place && named(scroller, PLACES).get(placeName);
  if (again) {
    layOutNear(again.closest(".item"));
    scroller.scrollTop += again.getBoundingClientRect().top - placeTop;
  } else if (scroller.scrollTop !== scrollTop) {
    scroller.scrollTop = scrollTop;
  }
}

const NEAR = 32; // enough elements to fill two screens

/** Gives an element and its neighbours their true height, which they otherwise take only when they come near the screen. */
function layOutNear(element) {
  const siblings = [...(element?.parentNode.children ?? [])];
  const at = siblings.indexOf(element);
  for (const near of siblings.slice(Math.max(0, at - NEAR), at + NEAR)) near.style.contentVisibility = "visible";
}

/** Scrolls to one of a list of elements. */
export function reveal(element, block) {
  layOutNear(element);
  element?.scrollIntoView({ block });
}

/**
 * Returns a function to call before a scroller's content grows. If the reader is at the end,
 * it stays in view from then on, until the reader does something.
 */
export function following(scroller, ...contents) {
  let follows = false, lastTop = 0;
  const atEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  const observer = new ResizeObserver(() => follows && (scroller.scrollTop = scroller.scrollHeight));
  for (const content of contents) observer.observe(content);
  for (const input of ["wheel", "pointerdown"]) scroller.addEventListener(input, () => (follows = false), { passive: true });
  scroller.addEventListener("scroll", () => {
    if (scroller.scrollTop < lastTop && !atEnd()) follows = false;
    lastTop = scroller.scrollTop;
  });
  return (grows) => (follows = grows && (follows || atEnd()));
}
