// One branch of a rollout, message by message, beside an outline.
import { empty, fill, h, markCurrent, pill, redraw, step, toast, unfoldable } from "./dom.js";
import { copyFork, forkCommand } from "./forks.js";
import { count, reward, took } from "./format.js";
import { nestedCall } from "./interventions.js";
import { callRow, interventionCard, words } from "./message.js";
import { forkLabel, gist, modelOf, voice } from "./model.js";
import { following, keepingPlace, reveal } from "./place.js";
import { amended, go, note } from "./route.js";
import { block, json, visible } from "./text.js";

/** Adds to each item of a path all else that is drawn with it, so that equal items draw alike. */
export function detailed(rollout, leaf) {
  const byNode = Map.groupBy(rollout.interventions, (i) => rollout.replacementOf.get(i.node)?.id ?? i.node);
  // A call that was read out of a turn's text has its arguments in the ledger.
  const inText = Map.groupBy(rollout.trace.tool_calls.filter((entry) => entry.arguments), (entry) => entry.node);
  const items = rollout.items(leaf);
  const onPath = new Set(items.flatMap(({ node, results }) => [node, ...results.values()]));
  return items.map(({ node, results }) => {
    const own = [node, ...results.values()];
    const interventions = own.flatMap((n) => byNode.get(n.id) ?? []);
    const calls = [...(node.message.tool_calls ?? []), ...(inText.get(node.id) ?? []).map(nestedCall)].map((call) => {
      const entry = rollout.ledger.get(call.id);
      const result = results.get(call.id) ?? entry?.result;
      return { call, entry, result, edits: rollout.edits.get(call.id), intervention: interventions.find((i) => i.call?.id === call.id && i.result === result) };
    });
    const forks = own.flatMap((n) => rollout.children[n.id]).filter((n) => !onPath.has(n) && !rollout.replacementOf.has(n.id));
    return {
      node, calls, forks, delegations: rollout.delegations.filter((d) => d.from === node.id), ids: own.map((n) => n.id), interventions: interventions.filter((i) => !i.call),
      // The reply that ended a rollout has no number, and is the one most worth sampling again.
      resample: rollout.turnOf.has(node.id) || node.hidden ? [...rollout.turnOf.keys()].filter((id) => id < node.id).length : null,
      label: rollout.label(node), turn: rollout.turnOf.get(node.id), modelCall: rollout.modelCallOf.get(node.replaces ?? node.id),
      credit: rollout.credits[node.id] ?? rollout.credits[node.replaces], hint: rollout.forkHint, namesModel: rollout.models.length > 1,
    };
  });
}

const intervened = (item) => item.interventions.length > 0 || item.calls.some((c) => c.intervention);

/** Says whether the server found the query in an item. */
const isIn = (found) => ({ node, ids, calls }) => [node.replaces, node.copy_of, ...ids].some((id) => found?.nodes?.includes(id))
  || calls.some(({ call }) => found?.calls?.includes(call.id));

function heading(rollout, { node, label, turn, resample, modelCall, credit, hint, namesModel }, raw) {
  const fork = (name, k, what) => h("button.quiet", {
    title: `Copy the command that ${what}:\n${forkCommand(rollout, k)}\n${hint}`.trim(), onclick: () => copyFork(rollout, k),
  }, name);
  const { usage, finish_reason: finish } = modelCall ?? {};
  return h("header",
    h("h4", label), node.message.name && h("span.dim", visible(node.message.name)),
    node.agent && h("span.agent", pill("side", ["agent ", visible(node.agent)])),
    namesModel && modelCall && h("span.model", pill("model", visible(modelOf(modelCall)))),
    node.hidden && (node.served ? pill("environment", "to the environment") : pill("interceptor", "hidden from the harness")),
    node.copy_of != null && pill("side", "carried over"),
    node.fork && pill("side", forkLabel(node)),
    turn && node.branch !== "main" && pill(node.branch),
    turn <= rollout.trace.forked_from?.turn && pill("fork", "replayed"),
    finish === "length" && pill("truncated", "cut at the token limit"),
    modelCall?.untrainable && h("span", { title: modelCall.untrainable }, pill("truncated", "untrainable")),
    Boolean(credit?.Reward) && h("span.credit", pill(credit.Reward > 0 ? "completed" : "failed", `reward ${credit.Reward > 0 ? "+" : ""}${reward(credit.Reward)}`)),
    credit?.Mask && h("span.credit", pill("truncated", "masked"), " ", visible(credit.Mask)),
    usage && h("span.dim", `${count(usage.prompt_tokens)} in · ${count(usage.completion_tokens)} out · ${took(modelCall)}`),
    h("span.actions",
      resample != null && fork("Resample", resample, "samples this turn again"),
      turn && fork("Fork after", turn, "replays through this turn and samples on"),
      h("button.quiet", { onclick: () => (raw.open = !raw.open) }, "JSON")));
}

/** One message with its calls, their results and the interventions on them. */
export function drawItem(rollout, item) {
  const { node, calls, interventions } = item;
  const record = { node, tool_calls: calls.map((c) => c.entry), model_call: item.modelCall };
  const raw = unfoldable(h(".raw"), "JSON", (open) => open && json(record, 400));
  const shownByCard = interventions.some((i) => i.after === node.message);
  return h("article.message", { "data-node": node.id, "data-kind": voice(node), "data-role": node.message.role },
    heading(rollout, item, raw), raw,
    !shownByCard && words(node.message),
    calls.map(({ call, entry, result, edits, intervention }) => (intervention ? interventionCard(intervention) : callRow(call, entry, result, edits))),
    // A reply that stands just above need not be repeated in its card.
    interventions.map((i) => interventionCard(i.aside ? { ...i, before: null } : i)));
}

function forkLinks(rollout, { forks, delegations }) {
  const starts = [...new Set([...delegations.map(({ prompt }) => rollout.nodes[prompt]), ...forks])];
  return starts.map((n) => h("a.branch-off", { href: amended({ node: n.id }) }, "↳", pill(n.branch, forkLabel(n) ?? n.branch), h("span", visible(gist(n.message)))));
}

/** The model calls that failed, each with the last turn that was recorded before it. */
function failures({ trace, turnOf, replacementOf }) {
  let after;
  return trace.model_calls.flatMap(({ node, error }) => {
    after = turnOf.get(replacementOf.get(node)?.id ?? node) ?? after;
    return error ? [{ error, after }] : [];
  });
}

/** What belongs to no message, and how the rollout ended. */
function ending({ status, cause, reason, nested, loose, failed, scores, notes }) {
  const score = ([name, value]) => h(".score-line", h("span", visible(name)), h("b", reward(value)), Object.hasOwn(notes, name) && block(".prose", notes[name], 4));
  return [
    nested.length > 0 && h("article.message", { "data-kind": "tool" }, h("header", h("h4", "Nested calls"), h("span.dim", "reported by the harness")),
      nested.map((entry) => callRow(nestedCall(entry), entry, entry.result))),
    loose.map((intervention) => interventionCard(intervention)),
    failed.map((call) => h(".ending", pill("failed", `model call failed${call.after ? ` after turn ${call.after}` : ""}`), h("span", visible(call.error)))),
    h(".ending", pill(status, cause ? `${status}: ${cause}` : status), h("span", status === "open" ? "New turns appear as they are recorded." : visible(reason))),
    Object.entries(scores).map(score),
  ];
}

export function conversationView() {
  const [branches, outline, messages, end] = [h(".branches"), h(".outline"), h(".messages"), h(".end")];
  const [start, onwards] = [h(".start"), h(".onward")];
  const scroller = h(".scroll", start, messages, onwards, end);
  const root = h(".split", h("nav.side", { "aria-label": "Outline" }, branches, outline), scroller);
  let rollout, items = [], selected, leaf, drawnFor, hasMatch;
  const follow = following(scroller, messages, end);

  function select(item, block) {
    if (!item) return;
    selected = item;
    markCurrent(messages, item.element);
    markCurrent(outline, item.link);
    if (!block) return;
    reveal(item.element, block);
    item.link.scrollIntoView({ block: "nearest" });
  }

  function visit(item, block = "start") {
    select(item, block);
    if (item) note({ node: item.node.id, turn: null, leaf: rollout.leafBelow(item.node.id) === leaf ? null : leaf.id });
  }

  /** A match may be far down in a long message. */
  function showMatch(item) {
    const mark = hasMatch(item) && item.element.querySelector("mark");
    if (mark && mark.getBoundingClientRect().bottom > scroller.getBoundingClientRect().bottom) mark.scrollIntoView({ block: "center" });
  }

  function onward(test, back, what) {
    const at = items.indexOf(selected);
    const order = [...items.slice(at + 1), ...items.slice(0, at + 1)];
    if (back) order.reverse();
    const item = order.find((i) => i !== selected && test(i)) ?? order.find(test);
    if (!item) return toast(`No ${what} on this branch`);
    visit(item);
    if (test === hasMatch) showMatch(item);
  }

  /** Draws only the items that changed, which on a long rollout is far quicker. */
  function draw(find) {
    const old = new Map(drawnFor === find ? items.map((item) => [item.signature, item]) : []);
    drawnFor = find;
    items = detailed(rollout, leaf).map((item) => {
      const signature = JSON.stringify(item);
      if (old.has(signature)) return old.get(signature);
      const choose = () => items.find((i) => i.signature === signature);
      const element = h(".item", { onclick: (event) => event.target.closest("a") || visit(choose(), null) }, drawItem(rollout, item), forkLinks(rollout, item));
      const link = h("button", { "data-kind": intervened(item) ? "interceptor" : voice(item.node), tabindex: -1, onclick: () => visit(choose()) },
        h("span.number", rollout.turnOf.get(item.node.copy_of) ?? item.turn), h("span", hasMatch(item) && h("mark", "•"), visible(gist(item.node.message), false)));
      return { ...item, signature, element, link };
    });
    for (const [parent, name] of [[messages, "element"], [outline, "link"]]) {
      const kept = new Set(items.map((item) => item[name]));
      for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
      let next = parent.firstChild;
      for (const element of kept) {
        if (element === next) next = next.nextSibling;
        else parent.insertBefore(element, next);
      }
    }
  }

  /** The branches, main chapters first, each with the turns that are its own. */
  function branchList() {
    if (rollout.leaves.length < 2) return null;
    const shown = new Set(rollout.path(leaf));
    const link = (end) => {
      const path = rollout.path(end);
      const branch = rollout.chapters.includes(end) && end.branch === "compaction" ? "main" : end.branch;
      const turns = path.filter((n) => n.branch === branch || n.branch === end.branch).map((n) => rollout.turnOf.get(n.id)).filter(Boolean);
      const span = turns.length > 1 ? `turns ${turns[0]}–${turns.at(-1)}` : turns.length ? `turn ${turns[0]}` : "no turn";
      const errand = rollout.delegations.findLast(({ prompt }) => path.includes(rollout.nodes[prompt]));
      const link = amended({ leaf: end.id, node: errand?.prompt ?? path.find((n) => !shown.has(n))?.id });
      return h("a", { href: link, "aria-current": end === leaf, title: gist(end.message) },
        pill(branch, end.agent ? visible(end.agent) : branch), h("span.dim", span), errand && h("span.errand", visible(gist(rollout.nodes[errand.prompt].message))));
    };
    return [h("h3", "Branches"), [...new Set([...rollout.chapters, ...rollout.leaves])].map(link)];
  }

  /** A link to the chapter `by` places from this one, at the turn that is nearest. */
  function chapterLink(by, text) {
    const at = rollout.chapters.indexOf(leaf);
    const other = at >= 0 && rollout.chapters[at + by];
    if (!other) return null;
    const shown = new Set(rollout.path(leaf));
    const own = rollout.path(other).filter((n) => !shown.has(n));
    const node = by > 0 ? own[0] : own.findLast((n) => rollout.turnOf.has(n.id));
    return h("a.branch-off", { href: amended({ leaf: other.id, node: node?.id }) }, text);
  }

  /** A subagent starts afresh, as the main conversation does after a compaction, and the reader must learn that there was more. */
  function earlier() {
    const delegation = rollout.delegations.findLast(({ prompt }) => items.some((item) => item.node.id === prompt));
    if (!delegation) return chapterLink(-1, "↰ This conversation follows an earlier one. Show what came before.");
    return h("a.branch-off", { href: amended({ node: delegation.from }) }, `↰ ${rollout.label(rollout.nodes[delegation.from])} started this subagent. Show it.`);
  }

  function show(next, params, live) {
    const followsTheLast = follow(live && rollout?.trace.status === "open") && leaf === rollout.chapters.at(-1);
    hasMatch = isIn(params.found);
    const wanted = params.node ? Number(params.node) : undefined;
    const sought = params.find !== drawnFor;
    rollout = next;
    // A node may be on several branches, and the link then says which is meant.
    const named = params.leaf && rollout.leafBelow(Number(params.leaf));
    leaf = named && (wanted == null || rollout.path(named).includes(rollout.nodes[wanted])) ? named : rollout.leafBelow(wanted);
    if (followsTheLast && leaf !== rollout.chapters.at(-1)) { // as after a compaction
      leaf = rollout.chapters.at(-1);
      note({ leaf: leaf.id, node: null, turn: null });
    }
    // A search looks on the other branches too.
    if (sought && params.find && wanted == null) leaf = [leaf, ...rollout.leaves].find((end) => detailed(rollout, end).some(hasMatch)) ?? leaf;
    if (live) keepingPlace(scroller, () => drawAll(params.find));
    else drawAll(params.find);

    const id = rollout.replacementOf.get(wanted)?.id ?? wanted;
    const target = items.find((item) => item.ids.includes(id)) ?? (sought && params.find ? items.find(hasMatch) : undefined);
    return () => {
      if (live) return select(target, null);
      if (target) visit(target), showMatch(target);
      else if (sought && params.find) showElsewhere(params.find, params.found);
    };
  }

  /** Says where a query is that is in no message. */
  function showElsewhere(query, { summary, nodes, calls }) {
    if (!summary && !nodes && !calls) return toast(/[\p{L}\p{N}]/u.test(query) ? "No match in this rollout" : "A search finds words, and no punctuation");
    if (summary && summary !== "ending") return toast(`The match is this rollout's ${summary}`);
    if (leaf !== rollout.chapters.at(-1)) return toast("The match is at the end of the rollout");
    reveal(messages.lastChild, "start");
    end.scrollIntoView({ block: "end" });
  }

  function drawAll(find) {
    draw(find);
    fill(start, earlier());
    fill(onwards, chapterLink(1, "↳ The rollout goes on in a new conversation, as after a compaction. Read on."));
    const { status, cause, reason, scores, score_notes: notes, tool_calls: ledger } = rollout.trace;
    const loose = rollout.interventions.filter((i) => i.node == null);
    const nested = ledger.filter((entry) => entry.node == null && !loose.some((i) => i.entry === entry));
    redraw(branches, [rollout.leaves.map((n) => [n.id, n.branch]), leaf?.id, find], branchList);
    // The ending is the rollout's, and would mislead below any other branch than the last.
    const last = leaf === rollout.chapters.at(-1);
    redraw(end, { status, cause, reason, nested, loose, failed: failures(rollout), scores: scores ?? {}, notes: notes ?? {}, blank: !leaf, last, find },
      (data) => data.last && [data.blank && empty("No messages", "The harness has not sent a request."), ending(data)]);
  }

  function unfold() {
    const folds = [...(selected?.element ?? messages).querySelectorAll("details")];
    const open = folds.some((fold) => !fold.open);
    for (const fold of folds) fold.open = open;
    for (const more of selected?.element.querySelectorAll(".more") ?? []) more.click();
  }

  function forkHere(again) {
    const turn = again ? selected?.resample : selected?.turn;
    if (turn == null) toast("Select a turn first, with j or k");
    else copyFork(rollout, turn);
  }

  const keys = [
    [["j", "k"], "Next or previous message", (back) => visit(step(items, selected, back ? -1 : 1))],
    [["g", "G"], "First or last message", (last) => visit(items.at(last ? -1 : 0))],
    [["i", "I"], "Next or previous intervention", (back) => onward(intervened, back, "intervention")],
    [["n", "N"], "Next or previous match", (back) => onward(hasMatch, back, "match")],
    [["b"], "Next branch", () => go((branches.querySelector("[aria-current] + a") ?? branches.querySelector("a"))?.hash ?? location.hash)],
    [["o"], "Unfold the message", unfold],
    [["f", "F"], "Copy a command: fork after this turn, or resample it", forkHere],
  ];
  return { root, show, keys };
}
