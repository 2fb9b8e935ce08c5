// The two views that are plain lists: interventions, and all else that was recorded.
import { empty, fold, h, pill } from "./dom.js";
import { count, duration, plural, took } from "./format.js";
import { interventionCard } from "./message.js";
import { modelOf } from "./model.js";
import { inConversation, panel } from "./panel.js";
import { block, json, visible } from "./text.js";

function place(rollout, id) {
  if (id == null) return null;
  const node = rollout.nodes[id];
  const label = rollout.label(node);
  const after = !label.startsWith("Turn") && rollout.turnOf.get(rollout.path(node).findLast((n) => rollout.turnOf.has(n.id))?.id);
  return h("a.place", { href: inConversation(id) }, after ? `After turn ${after}` : label);
}

export const interventionsView = () => panel("intervention-list", (rollout) => {
  const { interventions, trace } = rollout;
  if (!interventions.length) {
    return empty("No interventions", trace.receipts.length ? `Interceptors ran ${plural(trace.receipts.length, "time")} and allowed everything.` : "No interceptor ran on this rollout.");
  }
  return interventions.map((i) => h(".item", { "data-node": i.node }, interventionCard(i, place(rollout, i.node))));
});

const table = (titles, rows) => h("table.plain", h("thead", h("tr", titles.map((title) => h("th", title)))), h("tbody", rows.map((row) => h("tr", row.map((cell) => h("td", cell))))));

export const detailsView = () => ({
  ...panel("details", (rollout) => {
    const { trace, toolsets, toolsetOf } = rollout;
    const section = (title, n, body, open) => n > 0 && fold(".section", [title, h("span.dim", n > 1 && count(n))], body, open);
    const notes = new Map(Object.entries(trace.score_notes ?? {}));
    const numbers = [
      ...Object.entries(trace.scores ?? {}).map(([name, value]) => ["score", visible(name), String(value), notes.has(name) && block(".code", notes.get(name))]),
      ...Object.entries(trace.score_errors ?? {}).map(([name, error]) => ["score", visible(name), pill("failed"), block(".code", error)]),
      ...Object.entries(trace.agent_rewards ?? {}).map(([name, value]) => ["agent's reward", visible(name), String(value ?? "–"), ""]),
      ...Object.entries(trace.metrics ?? {}).map(([name, value]) => ["metric", visible(name), String(value), ""]),
    ];
    const modelCall = (call, i) => [
      place(rollout, call.node), modelOf(call), call.model_version, call.dialect, count(call.usage.prompt_tokens), count(call.usage.completion_tokens),
      took(call), call.finish_reason, toolsetOf[i] < 0 ? "" : `set ${toolsetOf[i] + 1}`, block(".code", JSON.stringify(call.sampling ?? {}), 1),
      visible([
        call.error, call.untrainable, call.dropped && `dropped ${call.dropped.join(", ")}`, call.retries && `retried after ${call.retries.join("; ")}`,
        call.prompt_changes && `sent as ${[...new Set(call.prompt_changes.flatMap((change) => change.forms))].join(", ")}`,
      ].filter(Boolean).join("; ")),
    ];
    const receipt = (r) => [
      place(rollout, r.node ?? rollout.ledger.get(r.tool_call_id)?.node), visible(r.interceptor), h("code", r.event), h("code", r.tool_call_id),
      r.decision === "allow" ? "allow" : pill("interceptor", r.decision), duration(r.duration_ms), visible(r.error ?? r.reason ?? r.mask ?? Object.entries(r.rewards ?? {}).map((pair) => pair.join(" ")).join(", ")),
    ];
    const tool = (t) => fold("", h("code", [t?.function?.name, t?.name, t?.type].find((name) => typeof name === "string") ?? "tool"), () => json(t, 200));
    return [
      section("Scores and metrics", numbers.length, () => table(["Kind", "Name", "Value", "Note"], numbers), true),
      section("Task", 1, () => json(trace.task), true),
      section("Metadata", trace.metadata ? 1 : 0, () => json(trace.metadata), true),
      section("Model calls", trace.model_calls.length, () =>
        table(["Reply", "Model", "Version", "Dialect", "In", "Out", "Time", "Finish", "Tools", "Settings", "Remarks"], trace.model_calls.map(modelCall)), trace.model_calls.length <= 50),
      section("Receipts", trace.receipts.length, () => table(["At", "Interceptor", "Event", "Call", "Decision", "Time", "Reason"], trace.receipts.map(receipt))),
      toolsets.map((tools, i) => section(`Tool set ${i + 1}`, tools.length, () => tools.map(tool))),
    ];
  }),
  keys: [],
});
