// Indexes a trace for the views. Maps, not objects, hold whatever is keyed by recorded text.
import { oneLine } from "./format.js";
import { findInterventions } from "./interventions.js";

export function textOf(message) {
  const { content } = message;
  return Array.isArray(content) ? content.filter((part) => part?.type === "text").map((part) => part.text).join("\n") : content ?? "";
}

/** A call's arguments as [name, text] pairs, or null unless the pairs say all that the model's text does. */
export function argumentsOf(raw) {
  try {
    const parsed = JSON.parse(raw);
    if (parsed?.constructor !== Object) return null;
    // Parsing hides a repeated name and rounds a long number, and the reader must see both.
    const skeleton = (json) => json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|\s+/g, "");
    if (skeleton(raw) !== skeleton(JSON.stringify(parsed))) return null;
    return Object.entries(parsed).map(([name, value]) => [name, typeof value === "string" ? value : JSON.stringify(value)]);
  } catch {
    return null;
  }
}

/** A call's arguments as one text, for a summary or a diff. */
export function argumentText(raw) {
  const pairs = argumentsOf(raw);
  return pairs?.length === 1 ? pairs[0][1] : pairs?.map((pair) => pair.join(": ")).join("\n") ?? raw;
}

/** Says whether a pair of argumentsOf holds shell text. */
export const isCommand = ([name]) => name === "command" || name === "cmd";

function callGist({ function: { name, arguments: raw } }) {
  const pairs = argumentsOf(raw);
  const commands = pairs?.filter(isCommand) ?? [];
  return commands.length === 1 ? commands[0][1] : `${name} ${pairs?.map(([, text]) => text).join(", ") ?? raw}`;
}

/** A message in one line. Agents put their reminders before a prompt, so those are passed over. */
export function gist(message) {
  const calls = message.tool_calls?.map(callGist).join(" · ");
  const text = textOf(message);
  const prompt = message.role === "user" && text.split("</system-reminder>").at(-1).trim();
  return oneLine(calls || prompt || text) || (Array.isArray(message.content) ? "(no text)" : "(empty)");
}

/**
 * Joins subagents to the calls that started them, as {call, from, prompt}: a call's ID and two nodes' IDs.
 * A trace does not say which that was, so it is the latest call with an argument that ends the subagent's prompt.
 */
function findDelegations({ nodes, children }) {
  const found = [];
  const offers = [];
  for (const { id, branch, message, copy_of: copyOf } of nodes) {
    if (copyOf != null) continue;
    for (const call of message.tool_calls ?? []) offers.push({ call, from: id });
    if (branch !== "subagent" || message.role !== "user" || !children[id].length) continue;
    const text = textOf(message).trim();
    const gives = ({ call }) => argumentsOf(call.function.arguments)?.some((pair) => !isCommand(pair) && pair[1].trim().length > 3 && text.endsWith(pair[1].trim()));
    const offer = offers.slice(-64).findLast((o) => !o.taken && gives(o));
    if (offer) (offer.taken = true), found.push({ call: offer.call.id, from: offer.from, prompt: id });
  }
  return found;
}

/** The leaves of the conversations that hold the main turns between them, in order. Each compaction starts another. */
function findChapters(rollout) {
  const { leaves, nodes, turnOf } = rollout;
  const chapters = [];
  let left = [...turnOf.keys()].filter((id) => nodes[id].branch === "main");
  let leaf = leaves.findLast((end) => end.branch === "main") ?? leaves.at(-1);
  while (leaf && !chapters.includes(leaf)) {
    chapters.unshift(leaf);
    const held = new Set(rollout.path(leaf).map((node) => node.copy_of ?? node.id));
    left = left.filter((id) => !held.has(id));
    leaf = left.length > 0 && rollout.leafBelow(left.at(-1));
  }
  return chapters;
}

export const modelOf = (call) => call?.named_model || call?.model;

export class Rollout {
  constructor({ trace, toolsets, toolset_of: toolsetOf, delivered, has_tokens: hasTokens, superseded, credits, edits, fork_hint: forkHint }) {
    Object.assign(this, { trace, toolsets, toolsetOf, hasTokens, superseded, credits, forkHint, nodes: trace.nodes });
    this.edits = new Map(Object.entries(edits));
    this.models = [...new Set(trace.model_calls.map(modelOf).filter(Boolean))];
    this.agents = [...new Set(trace.nodes.map((node) => node.agent).filter(Boolean))];
    this.children = trace.nodes.map(() => []);
    for (const node of trace.nodes) this.children[node.parent]?.push(node);
    this.turnOf = new Map(delivered.map((id, i) => [id, i + 1]));
    this.ledger = new Map(trace.tool_calls.map((entry) => [entry.id, entry]));
    this.modelCallOf = new Map(trace.model_calls.map((call) => [call.node, call]));
    this.replacementOf = new Map(trace.nodes.filter((n) => n.replaces != null).map((n) => [n.replaces, n]));
    this.leaves = trace.nodes.filter((n) => !this.children[n.id].length && !this.replacementOf.has(n.id));

    // A call's first result: a later one is an edit or a copy.
    this.resultOf = new Map(trace.tool_calls.filter((entry) => entry.result).map((entry) => [entry.id, entry.result]));
    for (const node of trace.nodes.toReversed()) {
      if (node.message.role === "tool") this.resultOf.set(node.message.tool_call_id, node);
    }
    this.interventions = findInterventions(this);
    this.delegations = findDelegations(this);
    this.chapters = findChapters(this);
  }

  /** The end of the conversation that a node is part of. Without a node, the end of the first chapter. */
  leafBelow(id) {
    let node = this.replacementOf.get(id) ?? this.nodes[id];
    if (!node) return this.chapters[0];
    while (this.children[node.id].length) {
      const next = this.children[node.id].filter((child) => !this.replacementOf.has(child.id));
      node = next.findLast((child) => child.branch === node.branch) ?? next.at(-1) ?? this.children[node.id][0];
    }
    return node;
  }

  path(leaf) {
    const path = [];
    for (let node = leaf; node; node = this.nodes[node.parent]) path.push(node);
    return path.reverse();
  }

  /** The conversation down to a leaf, as {node, results}: a result stands with its call, by call ID. */
  items(leaf) {
    const items = [];
    for (const node of this.path(leaf)) {
      const last = items.at(-1);
      const id = node.message.tool_call_id;
      const answers = last?.node.message.tool_calls?.some((call) => call.id === id) && !last.results.has(id);
      if (answers) last.results.set(id, node);
      else items.push({ node, results: new Map() });
    }
    return items;
  }

  /** What to call a node: "Turn 3", "User", "Result". */
  label(node) {
    const turn = this.turnOf.get(node.copy_of ?? (this.replacementOf.get(node.id) ?? node).id);
    if (turn) return `Turn ${turn}`;
    if (node.origin === "interceptor" && !node.original && node.message.role === "user") return "Interceptor";
    if (node.origin === "environment" && node.message.role === "user") return "User, played by the environment";
    return { system: "System", user: "User", assistant: "Reply", tool: "Result" }[node.message.role];
  }
}

/** Why a node stands beside an earlier one. */
export const forkLabel = ({ fork }) => (fork === "compaction" ? "after compaction" : fork);

/** The colour of a node: whose words it holds. */
export const voice = (node) => (["interceptor", "environment"].includes(node.origin) ? node.origin : { assistant: "model", tool: "tool" }[node.message.role] ?? "harness");
