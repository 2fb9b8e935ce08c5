// What a rollout's forks say of its turns: the value after each, and the turn that decided it.
import { get, store } from "./api.js";
import { copy, empty, h, percent, pill, svg } from "./dom.js";
import { plural, reward, shellWord } from "./format.js";
import { gist } from "./model.js";
import { inConversation, panel } from "./panel.js";
import { href } from "./route.js";
import { visible } from "./text.js";

export const forkCommand = ({ trace }, turn) => `interpose fork ${shellWord(trace.id)} --turn ${turn} --db ${shellWord(store.path)}`;

/** Copies the command, and says what it lacks, if anything. */
export const copyFork = (rollout, turn) => copy(forkCommand(rollout, turn), rollout.forkHint);

function plot(values, deciding, forksAt) {
  const ends = values.flatMap((v) => [v.value, v.low ?? v.value, v.high ?? v.value]);
  const [low, high] = [Math.min(0, ...ends), Math.max(0, ...ends)];
  const [first, turns] = [values[0].turn, values.at(-1).turn - values[0].turn + 1];
  const x = (turn) => (turn - first + 0.5) / turns;
  const y = (value) => 0.96 - (0.92 * (value - low)) / (high - low || 1);
  const point = (v) => svg("a", { href: forksAt(v), "data-deciding": v.turn === deciding },
    svg("title", `After turn ${v.turn}: ${reward(v.value)}, from ${plural(v.forks, "fork")}`),
    svg("rect", { x: percent(x(v.turn) - 0.5 / turns), width: percent(1 / turns), height: "100%" }),
    v.low != null && svg("line", { x1: percent(x(v.turn)), x2: percent(x(v.turn)), y1: percent(y(v.low)), y2: percent(y(v.high)) }),
    svg("circle", { cx: percent(x(v.turn)), cy: percent(y(v.value)), r: v.turn === deciding ? 6 : 4 }));
  const labelled = values.filter((v, i) => i % Math.ceil(values.length / 24) === 0);
  return h("section.card.values",
    h("h3", "Value after each turn", h("span", deciding == null ? "No turn stands out" : `Turn ${deciding} decided it`)),
    h(".plot",
      h(".scale", h("span", reward(Number(high.toFixed(2)))), h("span", reward(Number(low.toFixed(2))))),
      svg("svg",
        svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" },
          svg("path.zero", { d: `M0 ${y(0)}H1` }), svg("polyline", { points: values.map((v) => `${x(v.turn)},${y(v.value)}`).join(" ") })),
        values.map(point))),
    h(".turn-axis", labelled.map((v) => h("span", { style: { left: percent(x(v.turn)) } }, v.turn))));
}

async function draw(rollout, params, signal) {
  const { id } = rollout.trace;
  const { values: all, warnings, deciding_turn: deciding } = await get("credit", { id }, signal);
  const values = (all ?? []).filter((v) => v.value != null);
  const notes = (warnings ?? []).map((warning) => h(".ending", pill("truncated", "note"), h("span", visible(warning))));
  if (!values.length) {
    const all = h("button", { onclick: () => copyFork(rollout, "all -n 8") }, "Copy the command");
    return [notes, empty("No fork has a reward", "Fork this rollout at every turn, to see which one decided it.", h("br"), all)];
  }
  const forksAt = ({ turn, ending }) => (ending ? null : href("", { parent: id, turn }));
  const replies = [...rollout.turnOf.keys()];
  const line = (v) => {
    const node = v.ending ? rollout.nodes.findLast((n) => n.sampled) : rollout.nodes[replies[v.turn - 1]];
    return h("tr", { "data-node": node?.id, "data-deciding": v.turn === deciding },
      h("td", node ? h("a", { href: inConversation(node.id) }, `Turn ${v.turn}`) : "The start"),
      h("td.num", reward(v.value)), h("td.num", v.change != null && `${v.change > 0 ? "+" : ""}${reward(v.change)}`),
      h("td.dim", v.low != null && `${v.low.toFixed(2)} to ${v.high.toFixed(2)}`.replaceAll("-", "−")),
      h("td", v.ending ? h("span.dim", "ended here") : h("a", { href: forksAt(v) }, plural(v.forks, "fork"))),
      h("td", v.turn === deciding && pill("interceptor", "deciding turn"), " ", node && visible(gist(node.message))));
  };
  const titles = ["After", "Value", "Change", "95% interval", "From", "The model's reply"];
  return [plot(values, deciding, forksAt), notes, h("table.plain", h("thead", h("tr", titles.map((title) => h("th", title)))), h("tbody", values.map(line)))];
}

export const forksView = () => ({ ...panel("forks", draw), isOfOthers: true });
