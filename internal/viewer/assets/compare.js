// Two rollouts side by side, message against message.
import { detailed, drawItem } from "./conversation.js";
import { diff } from "./diff.js";
import { fold, h, markCurrent, redraw, step } from "./dom.js";
import { plural, reward, shortID } from "./format.js";
import { rewardText, statusPill } from "./list.js";
import { argumentsOf, gist, textOf } from "./model.js";
import { keepingPlace, reveal } from "./place.js";
import { facts, loadGroup, loadRollout } from "./rollout.js";
import { amended, current, go, href, note } from "./route.js";
import { seek } from "./text.js";

/** What the model wrote in an item, before any interceptor changed it. It is null for a message of another. */
function sampled(rollout, item) {
  if (item?.node.message.role !== "assistant") return null;
  const { message } = rollout.nodes[item.node.replaces] ?? item.node;
  return { reasoning: message.reasoning_content ?? "", text: textOf(message), calls: (message.tool_calls ?? []).map((call) => call.function) };
}

/** Two replies that differ, as texts for a diff. Arguments are shown as they were written if only that differs. */
function spelt(replies) {
  const spell = (argumentText) => (reply) => reply && [
    reply.reasoning && `Thinks: ${reply.reasoning}`, reply.text && `Says: ${reply.text}`,
    ...reply.calls.map((call) => `Calls ${call.name} with ${argumentText(call.arguments)}`),
  ].filter(Boolean).join("\n");
  const plain = replies.map(spell((raw) => argumentsOf(raw)?.map((pair) => pair.join(": ")).join("\n") ?? raw));
  return plain[0] === plain[1] ? replies.map(spell((raw) => raw)) : plain;
}

/** All that was said in an item, without the IDs that differ between any two rollouts. */
function substance(item) {
  const { role, content, reasoning_content: reasoning } = item?.node.message ?? {};
  return JSON.stringify([role, content, reasoning, item?.calls.map(({ call, result }) => [call.function, result?.message.content])]);
}

/** Pairs reply with reply, and the other messages between them with each other. */
function align(left, right) {
  const pairs = [];
  const isReply = (item) => !item || item.node.message.role === "assistant";
  for (let [i, j] = [0, 0]; i < left.length || j < right.length;) {
    const [leftWaits, rightWaits] = [isReply(left[i]) && !isReply(right[j]), isReply(right[j]) && !isReply(left[i])];
    pairs.push([leftWaits ? undefined : left[i++], rightWaits ? undefined : right[j++]]);
  }
  return pairs;
}

function side(rollout, group, parent, param) {
  const { trace } = rollout;
  const members = group.some((r) => r.id === trace.id) ? group : [trace, ...group];
  const option = (r) => h("option", { value: r.id, selected: r.id === trace.id }, `${shortID(r.id)} · ${r.status} · ${reward(r.reward)}`);
  const offersParent = trace.id !== parent && parent && h("option", { value: parent }, `${shortID(parent)} · the parent`);
  return h(".head",
    h(".title", h("h1", h("a", { href: href("rollout", { id: trace.id }) }, trace.task_id || shortID(trace.id))), statusPill(trace),
      h("span.score", h("span.dim", "reward "), rewardText(trace.reward)),
      h(".group", h("select", { "aria-label": "Rollout", onchange: ({ target }) => go(amended({ [param]: target.value, at: null })) }, members.map(option), offersParent))),
    facts(rollout));
}

/** The main conversation across compactions, and each message once. A subagent's follows the call that started it, or else stands where it was recorded. */
function story(rollout) {
  const told = new Set();
  const items = [];
  function tell(item) {
    const id = item.node.copy_of ?? item.node.id;
    if (told.has(id)) return;
    told.add(id);
    items.push(item);
    const errands = item.calls.flatMap(({ call }) => item.delegations.filter((d) => d.call === call.id));
    for (const { prompt } of errands) detailed(rollout, rollout.leafBelow(prompt)).forEach(tell);
  }
  // Subagents that run at once are recorded in any order. So those whose calls are not known go by their prompts.
  const prompt = (leaf) => gist((rollout.path(leaf).findLast((n) => n.message.role === "user") ?? leaf).message);
  const subagents = rollout.leaves.filter((leaf) => leaf.branch === "subagent").sort((a, b) => prompt(a).localeCompare(prompt(b)));
  const others = subagents.flatMap((leaf) => detailed(rollout, leaf));
  for (const item of rollout.chapters.flatMap((leaf) => detailed(rollout, leaf))) {
    others.filter((other) => other.node.id < item.node.id).forEach(tell);
    tell(item);
  }
  others.forEach(tell);
  return items;
}

function rows(rollouts) {
  const pairs = align(...rollouts.map(story));
  const replies = (pair) => pair.map((item, i) => sampled(rollouts[i], item));
  const parting = pairs.findIndex((pair) => new Set(replies(pair).map((reply) => JSON.stringify(reply))).size > 1);
  const shared = pairs.slice(0, parting < 0 ? pairs.length : parting);
  // Prompts and results hold paths, times and IDs, which differ between any two rollouts.
  const others = shared.filter(([a, b]) => substance(a) !== substance(b)).length;
  const row = (pair, at) => h(".item.pair", { "data-at": at }, pair.map((item, i) => (item ? drawItem(rollouts[i], item) : h("div"))));
  const title = others ? `${plural(shared.length, "message")} with the same replies. The prompts or results of ${others} differ` : `${plural(shared.length, "message")} alike`;
  const where = parting >= 0 && (pairs[parting][0] ?? pairs[parting][1]);
  return [
    shared.length > 0 && fold(".section.shared", title, () => shared.map(row), false, "shared"),
    h(".divergence", where ? `The replies part here: ${where.label.toLowerCase()}${where.node.branch === "subagent" ? ", of a subagent" : ""}`
      : others ? "The model's replies are the same" : "The two conversations are the same"),
    where && h(".parting", diff(...spelt(replies(pairs[parting])))),
    pairs.slice(shared.length).map((pair, i) => row(pair, shared.length + i)),
    h(".pair", rollouts.map(({ trace }) => h(".ending", statusPill(trace), h("span", trace.reason)))),
  ];
}

export function comparePage(setPlace) {
  const [heads, body] = [h(".pair.heads"), h(".scroll")];
  const root = h("main.rollout.compare", heads, body);
  let rollouts = [];
  const places = () => [...body.querySelectorAll(".item")].filter((item) => !item.closest("details:not([open])"));

  function visit(place) {
    if (!place) return;
    markCurrent(body, place);
    reveal(place, "start");
    note({ at: place.dataset.at });
  }

  async function load(params, signal, live) {
    rollouts = await Promise.all([params.id, params.with].map((id, i) => loadRollout(id ?? "", rollouts[i], signal)));
    const group = await loadGroup(rollouts[0].trace, signal);
    const revisions = rollouts.map((rollout) => rollout.revision);
    seek(null);
    setPlace("Compare", h("span", rollouts.map(({ trace }) => shortID(trace.id)).join(" and ")));
    const parent = rollouts[0].trace.forked_from?.id;
    redraw(heads, [revisions, group], () => [side(rollouts[0], group, parent, "id"), side(rollouts[1], group, parent, "with")]);
    keepingPlace(body, () => redraw(body, revisions, () => rows(rollouts)));
    const { at } = current().params; // the reader may have moved during the load
    const place = places().find(({ dataset }) => dataset.at === at);
    return () => (live ? markCurrent(body, place) : visit(place));
  }

  const keys = () => [["Compare", [
    [["j", "k"], "Next or previous pair", (back) => visit(step(places(), body.querySelector("[data-current]"), back ? -1 : 1))],
    [["s"], "Swap sides", () => go(amended({ id: rollouts[1].trace.id, with: rollouts[0].trace.id }))],
    [["c"], "Back to the left rollout", () => go(href("rollout", { id: rollouts[0].trace.id }))],
  ]]];
  return { root, load, keys };
}
