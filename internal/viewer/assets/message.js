// Draws messages, tool calls and interventions, for every view that has them.
import { diff } from "./diff.js";
import { fold, h, pill } from "./dom.js";
import { effects } from "./files.js";
import { duration, oneLine, took } from "./format.js";
import { argumentsOf, argumentText, isCommand, textOf } from "./model.js";
import { block, json, matches, visible } from "./text.js";

const absent = (text) => h("p.absent", text);

function part(item, style, lines) {
  if (item?.type === "text" && typeof item.text === "string") return block(style, item.text, lines);
  const url = item?.type === "image_url" && item.image_url?.url;
  if (typeof url !== "string") return fold("", "Content that is not text", () => json(item));
  if (/^data:image\/(png|jpeg|gif|webp);base64,/.test(url)) {
    return h("img.recorded", { src: url, alt: "A recorded image", onclick: ({ target }) => target.classList.toggle("whole") });
  }
  // Fetching it would tell its host that the trace was read.
  return h(".unfetched", absent("Image, not loaded:"), block(".code", url, 1));
}

function content(message) {
  const [style, lines] = { tool: [".code", 12], system: [".prose", 4], user: [".prose", 10] }[message.role] ?? [".prose", 24];
  if (Array.isArray(message.content)) return message.content.map((item) => part(item, style, lines));
  return message.content ? block(style, message.content, lines) : !message.tool_calls && absent("Empty");
}

function reasoning({ reasoning_content: text }) {
  return text && fold(".reasoning", ["Reasoning", h("span.dim", oneLine(text))], () => block(".prose", text, 200), matches(text));
}

/** A message without its calls. */
export const words = (message) => [reasoning(message), content(message)];

function args(raw) {
  const pairs = argumentsOf(raw);
  if (!pairs?.length) return block(".code", raw);
  // Given both names, a tool runs only one, and the reader must see which is which.
  const commands = pairs.filter(isCommand);
  const command = commands.length === 1 && commands[0];
  const rest = pairs.filter((pair) => pair !== command).map(([name, text]) => h(".argument", h("span.dim", visible(name)), block(".code", text)));
  return [command && block(".code.command", command[1]), rest.length > 0 && h(".arguments", rest)];
}

const toolName = (call) => h("span.tool-name", { title: call.id }, visible(call.function.name));
const whole = (message) => [words(message), message.tool_calls?.map((call) => [toolName(call), args(call.function.arguments)])];
const errorFlag = (message) => message?.is_error && pill("failed", "error");

const NO_RESULT = {
  pending: "Waiting for the result…",
  not_run: "Not run",
  unknown: "Released, and no result came",
  executed: "It ran, and the model was not sent a result",
};

/** Where the result is, for a call that was read out of a turn's text. */
const toldInText = (entry) => entry?.arguments && entry.node != null && ["executed", "answered"].includes(entry.outcome) ? "In the next message" : null;

/** A call beside its result. `entry` is its line in the ledger, if it has one. */
export function callRow(call, entry, result, edits) {
  return h(".call", { "data-outcome": entry?.outcome },
    h(".pane", h(".pane-title", toolName(call), entry?.served && pill("environment", "served by the environment")), args(call.function.arguments)),
    h(".pane.result",
      h(".pane-title", "Result", errorFlag(result?.message),
        result?.origin === "interceptor" && pill("interceptor", "by an interceptor"), h("span.aside", entry && took(entry))),
      result ? content(result.message) : absent(toldInText(entry) ?? NO_RESULT[entry?.outcome] ?? "No result")),
    effects(entry, edits));
}

function receiptLine(receipt) {
  return h(".receipt",
    h("b", visible(receipt.interceptor)), h("code", receipt.event), h("span", "→ ", receipt.decision), h("span.dim", duration(receipt.duration_ms)),
    receipt.reason && h("q", visible(receipt.reason)), receipt.error && block(".code.error", receipt.error));
}

/** A message with its calls, as one text. */
export const flat = (message) => [textOf(message), ...(message.tool_calls ?? []).map((c) => `${c.function.name}: ${argumentText(c.function.arguments)}`)].filter(Boolean).join("\n");

/** The three panes and the diffs of an intervention on a call. */
function onCall({ call, entry, result }, saw) {
  const raw = call.function.arguments;
  const ran = entry.executed_arguments ?? raw;
  const blocked = entry.outcome === "answered" || entry.outcome === "not_run";
  return {
    panes: [
      [[entry.node == null ? "Reported" : "Sampled", toolName(call), entry.served && pill("environment", "served by the environment")], args(raw)],
      [["Ran", errorFlag(result?.original)], blocked ? absent("Nothing") : [
        args(ran),
        result?.original && h(".returned", content(result.original)),
        entry.outcome !== "executed" && absent(NO_RESULT[entry.outcome]),
      ]],
      [[saw, errorFlag(result?.message)], result ? content(result.message) : absent(toldInText(entry) ?? "No result")],
    ],
    diffs: [
      entry.executed_arguments && ["Sampled → ran", argumentText(raw), argumentText(ran)],
      result?.original && [`Returned → ${saw.toLowerCase()}`, textOf(result.original), textOf(result.message)],
    ],
  };
}

/** The same for an intervention on a message. */
function onMessage({ before, after, kind }, saw) {
  if (!before && !after) return { panes: [], diffs: [] };
  const sampled = before?.role === "assistant";
  return {
    panes: [
      [sampled ? "Sampled" : "Harness sent", before ? whole(before) : absent("Nothing")],
      sampled && ["Ran", absent("Nothing: the harness was not given this reply")],
      [saw, after ? whole(after) : absent("Nothing")],
    ],
    diffs: [before && after && kind !== "continued" && [`${sampled ? "Sampled" : "Sent"} → ${saw.toLowerCase()}`, flat(before), flat(after)]],
  };
}

/** What was sampled, what ran and what the model saw, with the diff and the receipts. */
export function interventionCard(intervention, place = null) {
  const { panes, diffs } = (intervention.call ? onCall : onMessage)(intervention, intervention.unseen ? "Model would see" : "Model saw");
  return h("section.intervention", { "data-what": intervention.kind },
    h("header", place, h("strong", intervention.kind), h(".receipts", intervention.receipts.map(receiptLine),
      !intervention.receipts.length && h("span.dim", "no receipt in this rollout"))),
    panes.length > 0 && h(".panes", panes.filter(Boolean).map(([title, body]) => h(".pane", h(".pane-title", title), body))),
    diffs.filter(Boolean).map(([title, before, after]) => h(".pane.change", h(".pane-title", title), diff(before, after))),
    effects(intervention.entry, intervention.edits));
}
