// The training rows: tokens by mask and logprob, and where and why a row split.
import { get } from "./api.js";
import { empty, fill, h, lazily, percent, pill } from "./dom.js";
import { count, plural } from "./format.js";
import { gist } from "./model.js";
import { inConversation, panel } from "./panel.js";
import { amended, go } from "./route.js";
import { visible } from "./text.js";

// The lower ends of the shades of logprob, from sure to surprising.
const SHADES = [-0.1, -0.5, -1.5, -3, -Infinity];
const CONTEXT_EDGE = 12;
const CHUNK = 1000;

const REASONS = new Map([
  ["new_conversation", "A new conversation starts here, as for a subagent or after a compaction."],
  ["fork", "The conversation forks here, and the earlier row follows another branch."],
  ["prompt_changed", "The prompt no longer starts with the earlier prompt: the history or its template changed."],
  ["reply_cut", "The earlier reply was cut at the token limit, and the next prompt closes it differently."],
  ["reply_changed", "The earlier reply came back as other ids than were sampled, as when a template drops old reasoning."],
]);

const shade = (logprob) => SHADES.findIndex((least) => logprob > least);

const rowName = (row) => (row.left_out ? "Left out" : `Row ${row.row}`);

/** A token's text if the engine gave it, and otherwise its id. One whose text is empty is a part of the next character. */
function spelt(text, id, props) {
  return text == null ? h("span.token", props, id) : h("span.token.spelt", props, visible(text.replaceAll("\n", "↵") || "▫", false));
}

/** The ids from..to of a row. A long stretch is shown a chunk at a time. */
function ids(row, from, to, texts) {
  const token = (i) => (row.loss_mask[i]
    ? spelt(texts?.[i - from], row.token_ids[i], { "data-at": i, "data-shade": shade(row.logprobs[i]), "data-split": i === row.split?.at })
    : h("span.token", { "data-at": i, "data-split": i === row.split?.at }, row.token_ids[i]));
  const range = (a, b) => Array.from({ length: b - a }, (_, i) => token(a + i));
  function gap(a, b) {
    if (b - a <= 2 * CONTEXT_EDGE) return range(a, b);
    const next = Math.min(b, a + CHUNK);
    const button = h("button.gap", { onclick: () => button.replaceWith(...range(a, next), ...gap(next, b)) }, `${count(b - a)} more`);
    return [button];
  }
  const head = Math.min(to, from + (row.loss_mask[from] ? CHUNK : CONTEXT_EDGE));
  const tail = Math.max(head, to - CONTEXT_EDGE);
  return [range(from, head), gap(head, tail), range(tail, to)];
}

function splitNote(row, rows) {
  if (!row.split_reason) return null;
  const { split } = row;
  const side = (of, list) => h(".ids", h("span.dim", rowName(of).toLowerCase()), split.shared.map((id) => spelt(row.vocabulary[id], id, {})),
    list.map((id, i) => spelt(row.vocabulary[id], id, { "data-split": i === 0 })), !list.length && h("span.absent", "ends"));
  return h("section.intervention.split-note",
    h("header", h("strong", split ? `Split from ${rows[split.row].left_out ? "a row that is left out" : `row ${split.row}`} at token ${count(split.at)}` : "A row of its own"), h("code", visible(row.split_reason))),
    h(".pane", h("p", REASONS.get(row.split_reason.split(":")[0])), split && [side(rows[split.row], split.before), side(row, split.after)]));
}

function stretches(rollout, row) {
  const stretch = (from, to, title, node) => {
    const body = lazily(h(".ids"), () => ids(row, from, to, row.texts[node]));
    const words = node != null && !row.texts[node] && h("p.dim", visible(gist(rollout.nodes[node].message)));
    return h(".stretch", { "data-node": node }, h(".stretch-title", title, h("span.dim", `${count(from)}–${count(to - 1)}`)), h("", body, words));
  };
  // The place of a split starts a stretch, so that it is never folded away.
  function context(from, to) {
    const at = row.split?.at;
    if (from < at && at < to) return [context(from, at), context(at, to)];
    return from < to && stretch(from, to, h("span.dim", "Context"));
  }
  return row.turns.map(({ node, start, end }, i) => {
    const mean = row.logprobs.slice(start, end).reduce((a, b) => a + b, 0) / (end - start);
    const link = h("a", { href: inConversation(node) }, rollout.label(rollout.nodes[node]));
    return [context(row.turns[i - 1]?.end ?? 0, start), stretch(start, end, [link, h("span.dim", `mean ${mean.toFixed(2)}`)], node)];
  });
}

function rowList(rows, shown) {
  const longest = Math.max(...rows.map((row) => row.length));
  const mark = (kind, from, to) => h("i", { "data-kind": kind, style: { left: percent(from / longest), width: percent((to - from) / longest) } });
  return h(".row-list", rows.map((row) => h("a", { href: amended({ row: row.row, node: null }), "aria-current": row.row === shown },
    h("b", rowName(row)), h("span", pill(row.branch)),
    h(".track", mark("context", 0, row.length), row.turns.map(({ start, end }) => mark(row.left_out ? "side" : "model", start, end)), row.split && mark("interceptor", row.split.at, row.split.at)),
    h("span.num", row.left_out ? "not exported" : `${count(row.turns.reduce((sum, turn) => sum + turn.end - turn.start, 0))} of ${count(row.length)} trained`),
    h("code", row.split_reason.split(":")[0]))));
}

function whyNoRows({ superseded, hasTokens }) {
  if (superseded) return ["A resumed run has these turns in another rollout, and they train there."];
  return hasTokens ? ["No turn is left to train on."] : ["Token ids are captured when rollouts run with ", h("code", "--engine auto"), "."];
}

export function tokensView() {
  let rows = [], shown = 0;

  async function draw(rollout, params, signal) {
    const refused = Map.groupBy(rollout.trace.model_calls.filter((call) => call.untrainable), (call) => call.untrainable);
    const warnings = [...refused].map(([why, calls]) => h(".ending", pill("truncated", `${plural(calls.length, "turn")} in no row`), h("span", visible(why))));
    const masked = Object.values(rollout.credits).filter((credit) => credit.Mask).length;
    if (masked) warnings.push(h(".ending", pill("truncated", `${plural(masked, "turn")} masked`), h("span", "A masked turn is only context.")));
    const data = rollout.hasTokens && await get("tokens", { id: rollout.trace.id, row: params.row ?? "", node: params.node ?? "" }, signal);
    if (!data?.rows?.length) return [warnings, empty("No training rows", ...whyNoRows(rollout))];
    if (!rollout.trace.sealed) warnings.push(h(".ending", pill("open", "not exported yet"), h("span", "An export has these rows once the rollout has ended.")));
    [rows, shown] = [data.rows, data.shown.row];
    const row = { ...rows[shown], ...data.shown, texts: data.texts, vocabulary: data.vocabulary };

    const readout = h("span.readout", "Point at a token for its logprob");
    const onmouseover = ({ target: { dataset: { at } } }) => at && fill(readout, `token ${count(at)} · id ${row.token_ids[at]} · `,
      row.loss_mask[at] ? `mask 1 · logprob ${row.logprobs[at].toFixed(3)} · p ${Math.exp(row.logprobs[at]).toPrecision(2)}` : "mask 0");
    return [
      warnings, rowList(rows, shown), splitNote(row, rows),
      row.left_out && h(".ending", pill("side", "not trained on"), h("span", `An export has ${row.branch} turns only with `, h("code", "--all-branches"), ".")),
      h(".legend", h(".ids", h("span.token", "mask 0"), h("span.dim", "mask 1, by logprob"),
        SHADES.map((least, i) => h("span.token", { "data-shade": i }, i < SHADES.length - 1 ? `> ${least}` : "lower"))), readout),
      h("", { onmouseover }, stretches(rollout, row)),
    ];
  }
  return panel("tokens", draw, [[["r", "R"], "Next or previous row", (back) => rows.length && go(amended({ row: (shown + rows.length + (back ? -1 : 1)) % rows.length, node: null }))]]);
}
