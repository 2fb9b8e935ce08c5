// Finds what interceptors did. The graph and the ledger say what changed, and
// the receipts say who changed it; this joins the two.
//
// An intervention is {kind, node, receipts} and, by kind, `call` (with `entry`,
// `result` and `edits`), `before` and `after` (messages), or nothing more. `node` is the
// ID of the node that it is shown at, or null if it belongs to none. `unseen`
// says that the model has not been called with what the interceptor wrote.

const approvals = { allowed: "allowed by a person", denied: "denied by a person", none: "not approved" };

export function findInterventions(rollout) {
  const { trace, nodes, children } = rollout;
  const acted = trace.receipts.filter((receipt) => receipt.decision !== "allow");
  const byCall = Map.groupBy(acted, (receipt) => receipt.tool_call_id);
  const byNode = Map.groupBy(acted, (receipt) => receipt.node);
  const found = [];
  const prompted = new Set();
  for (const node of nodes.toReversed()) if (node.sampled || prompted.has(node.id)) prompted.add(node.parent);
  function add(kind, node, receipts, rest) {
    const written = rest.result ?? (rest.after && nodes[node]);
    found.push({ kind, node, receipts, unseen: Boolean(written) && !prompted.has(written.id), ...rest });
  }

  const at = (id, event) => (byNode.get(id) ?? []).filter((receipt) => receipt.event === event);
  // A request's receipts name its last node, which is at or below any of its messages.
  function ofRequest(node) {
    for (; node && node.message.role !== "assistant"; node = children[node.id][0]) {
      const receipts = at(node.id, "on_request");
      if (receipts.length) return receipts;
    }
    return [];
  }
  // A receipt names only the weightiest thing that was done, so a lighter one may hide behind another word.
  function doing(decision, receipts) {
    const exact = receipts.filter((receipt) => receipt.decision === decision);
    return exact.length ? exact : receipts;
  }

  for (const entry of trace.tool_calls) {
    const result = rollout.resultOf.get(entry.id);
    const own = (byCall.get(entry.id) ?? []).filter((receipt) => !["note", "reward", "mask"].includes(receipt.decision));
    const receipts = [...own];
    if (entry.outcome === "answered" && !own.length) receipts.push(...doing("answer", at(entry.node, "on_response").filter((r) => !r.tool_call_id)));
    if (result?.original && !own.some((receipt) => receipt.event === "on_tool_result")) receipts.push(...doing("rewrite", ofRequest(nodes[result.id])));
    const kinds = [
      entry.outcome === "answered" && "answered",
      ...new Set(own.filter((receipt) => receipt.decision === "ask").map((receipt) => approvals[receipt.approval.answer])),
      entry.executed_arguments && "arguments changed",
      result?.original && "result rewritten",
      own.some((receipt) => receipt.decision === "undo") && "undone",
      own.some((receipt) => receipt.decision === "terminate") && "terminated",
      own.some((receipt) => receipt.decision === "error") && "interceptor failed",
    ].filter(Boolean);
    const call = nodes[entry.node]?.message.tool_calls?.find((c) => c.id === entry.id) ?? nestedCall(entry);
    if (kinds.length) add(kinds.join(", "), entry.node, receipts, { call, entry, result, edits: rollout.edits.get(entry.id) });
  }

  for (const node of nodes) {
    const { message, original } = node;
    if (node.copy_of != null || rollout.resultOf.get(message.tool_call_id) === node) continue;
    const parent = nodes[node.parent];
    if (node.replaces != null) {
      add("reply replaced", node.id, doing("replace", at(node.replaces, "on_response")), { before: nodes[node.replaces].message, after: message });
    } else if (original) {
      add("message rewritten", node.id, doing("rewrite", ofRequest(node)), { before: original, after: message });
    } else if (node.origin === "interceptor" && message.role === "user") {
      const continues = at(node.parent, "on_response").filter((receipt) => receipt.decision === "continue");
      if (continues.length) add("continued", node.id, continues, { before: parent.message, after: message });
      else add("note added", node.id, doing("note", [...ofResults(parent), ...ofRequest(node)]), { after: message });
    }
  }
  // The receipts of the messages above a note, back to the turn that they follow.
  function ofResults(node) {
    if (!node || node.message.role === "assistant") return [];
    const judged = (byCall.get(node.message.tool_call_id ?? "") ?? []).filter((receipt) => receipt.event === "on_tool_result");
    return [...ofResults(nodes[node.parent]), ...judged, ...at(node.id, "on_request")];
  }

  const claimed = new Set(found.flatMap((intervention) => intervention.receipts));
  const names = { terminate: "terminated", drop: "message dropped", sampling: "sampling changed", error: "interceptor failed", continue: "continued", note: "note added", reward: "turn rewarded", mask: "turn masked" };
  for (const receipt of acted) {
    const node = receipt.node ?? rollout.ledger.get(receipt.tool_call_id)?.node ?? null;
    if (receipt.dropped) {
      for (const before of receipt.dropped) add(names.drop, node, [receipt], { before });
    } else if (!claimed.has(receipt)) {
      const stopped = receipt.event === "on_response" && nodes[node]?.hidden;
      add(names[receipt.decision] ?? receipt.decision, node, [receipt], { before: stopped ? nodes[node].message : undefined, aside: true });
    }
  }
  return found.sort((a, b) => (a.node ?? Infinity) - (b.node ?? Infinity) || 0);
}

/** The call of a ledger entry that no recorded turn proposed. */
export const nestedCall = (entry) => ({ id: entry.id, function: { name: entry.name, arguments: entry.arguments ?? "" } });
