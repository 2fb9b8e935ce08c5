import { fill, h, markCurrent, step } from "./dom.js";
import { keepingPlace, reveal } from "./place.js";
import { amended, go, note } from "./route.js";

/** The link to a node in the conversation. */
export const inConversation = (node) => amended({ view: null, node, row: null });

/**
 * A view that is drawn whole by draw(rollout, params, signal). Its elements with
 * a data-node are the places that the keyboard steps through and a link can name.
 */
export function panel(name, draw, moreKeys = []) {
  const root = h(`.scroll.${name}`);
  const places = () => [...root.querySelectorAll("[data-node]")];
  const selected = () => root.querySelector("[data-current]");

  function visit(place) {
    if (!place) return;
    markCurrent(root, place);
    reveal(place, "nearest");
    note({ node: place.dataset.node, turn: null });
  }

  async function show(rollout, params, live, signal) {
    const content = await draw(rollout, params, signal);
    const node = (live && selected()?.dataset.node) || params.node; // the reader may have moved during the load
    if (live) keepingPlace(root, () => fill(root, content));
    else fill(root, content);
    const place = places().find((element) => element.dataset.node === node);
    markCurrent(root, place);
    return () => live || reveal(place, "center");
  }

  const keys = [
    [["j", "k"], "Next or previous", (back) => visit(step(places(), selected(), back ? -1 : 1))],
    [["g", "G"], "First or last", (last) => visit(places().at(last ? -1 : 0))],
    [["Enter"], "Show it in the conversation", () => selected() && go(inConversation(selected().dataset.node))],
    ...moreKeys,
  ];
  return { root, show, keys };
}
