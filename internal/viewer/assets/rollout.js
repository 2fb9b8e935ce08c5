// The page of one rollout: its heading, its group, and a tab for each view.
//
// A view is {root, keys, show(rollout, params, live, signal)}. Its show may
// return a function, which runs once the view is on the screen. One that
// `isOfOthers` shows other rollouts too, and is drawn again when any changes.
import { get } from "./api.js";
import { conversationView } from "./conversation.js";
import { detailsView, interventionsView } from "./details.js";
import { copy, fill, h, redraw, step, toast } from "./dom.js";
import { forksView } from "./forks.js";
import { count, oneLine, plural, reward, short, shortID, took, when } from "./format.js";
import { graphView } from "./graph.js";
import { rewardText, statusPill } from "./list.js";
import { Rollout } from "./model.js";
import { amended, current, go, href, replace, trail } from "./route.js";
import { seek, visible } from "./text.js";
import { timelineView } from "./timeline.js";
import { tokensView } from "./tokens.js";

const GROUP_SHOWN = 32;
const TABS = new Map([
  ["conversation", conversationView], ["interventions", interventionsView], ["graph", graphView],
  ["timeline", timelineView], ["tokens", tokensView], ["details", detailsView], ["forks", forksView],
]);

/** Loads a rollout. If `known` is still how it stands, the server says so and `known` is returned. */
export async function loadRollout(id, known, signal) {
  const data = await get("rollout", { id, known: known?.revision ?? "" }, signal);
  return data.trace ? Object.assign(new Rollout(data), { revision: data.revision }) : known;
}

export const loadGroup = ({ group, run }, signal) => (group ? get("rollouts", { group, run: run ?? "", sort: "started", limit: 256 }, signal) : []);

/** The rollout of the group that is most worth comparing with: the one whose reward differs most. */
function rival(trace, group) {
  const gap = (r) => (r.reward == null ? -1 : Math.abs(r.reward - (trace.reward ?? 0)));
  return group.filter((r) => r.id !== trace.id).sort((a, b) => gap(b) - gap(a))[0]?.id ?? trace.forked_from?.id;
}

export function facts({ trace, models, agents }) {
  const fact = (name, value) => value && h("span", h("span.dim", name), " ", value);
  const parent = trace.forked_from;
  const ownRewards = new Map(Object.entries(trace.agent_rewards ?? {}));
  const agent = (name) => (ownRewards.has(name) ? `${name} (reward ${reward(ownRewards.get(name))})` : name);
  return h(".facts",
    fact("harness", trace.harness), fact("agents", agents.map(agent).join(", ")),
    models.length > 1 ? fact("models", models.join(", ")) : fact("model", trace.model), fact("version", trace.model_version),
    fact("turns", count(trace.turns)), fact("tokens", short(trace.usage.prompt_tokens + trace.usage.completion_tokens)),
    fact("time", took(trace)), fact("started", when(trace.started)),
    trace.resumed_from && fact("continues", h("a", { href: href("rollout", { id: trace.resumed_from }) }, shortID(trace.resumed_from))),
    parent && fact("forked from", h("a.parent", { href: href("rollout", { id: parent.id, turn: parent.turn }) }, `${shortID(parent.id)} at turn ${parent.turn}`)));
}

function heading({ trace, models, agents, group, forks, view }) {
  const member = (r) => h("a.member", {
    href: href("rollout", { id: r.id, view }), "aria-current": r.id === trace.id, title: `${shortID(r.id)}: ${r.status}, reward ${reward(r.reward)}`,
  }, rewardText(r.reward));
  const other = rival(trace, group);
  const faults = Object.entries(trace.score_errors ?? {}).map(([name, error]) => `the scorer ${name} failed: ${oneLine(error)}`);
  const aside = [trace.reason, ...faults].filter(Boolean).join("; ") || (typeof trace.task?.prompt === "string" ? oneLine(trace.task.prompt) : "");
  return [
    h(".title",
      h("h1", visible(trace.task_id || `Rollout ${shortID(trace.id)}`)), statusPill(trace),
      h("span.score", h("span.dim", "reward "), rewardText(trace.reward)), h("span.reason", { title: aside }, visible(aside)),
      h(".group",
        forks > 0 && h("a", { href: href("", { parent: trace.id }) }, forks > 99 ? "99+ forks" : plural(forks, "fork")),
        group.length > 1 && [h("a.dim", { href: href("", { group: trace.group, run: trace.run }) }, "Group"), h(".members", group.slice(0, GROUP_SHOWN).map(member))],
        other && h("a.button", { href: href("compare", { id: trace.id, with: other }) }, "Compare"))),
    facts({ trace, models, agents }),
  ];
}

export function rolloutPage(setPlace) {
  const [head, tabs, body] = [h("header.head"), h("nav.tabs", { "aria-label": "Views" }), h(".view")];
  const find = h("input", {
    placeholder: "Find in this rollout", "aria-label": "Find in this rollout", autocomplete: "off", spellcheck: "false",
    onkeydown: (event) => event.key === "Enter" && (event.stopPropagation(), find.blur()),
    onchange: () => replace(amended({ find: find.value.trim(), view: null, node: null })),
  });
  const root = h("main.rollout", head, h(".tab-bar", tabs, find), body);
  const views = new Map();
  let rollout, group = [], forks = 0, name, found;

  const tabLink = (tab) => amended({ view: tab === "conversation" ? null : tab });

  async function load(params, signal, live) {
    const before = rollout;
    if (live || !rollout) {
      const next = await loadRollout(params.id ?? "", rollout, signal);
      [group, { length: forks }] = await Promise.all([loadGroup(next.trace, signal), get("rollouts", { parent: next.trace.id, limit: 100 }, signal)]);
      rollout = next;
    }
    const { trace, models, agents } = rollout;
    const asked = JSON.stringify([params.find, rollout.revision]);
    if (found?.asked !== asked) found = { ...(params.find && await get("find", { id: trace.id, q: params.find }, signal)), asked };
    const { nodes, tool_calls, model_calls, receipts, ...summary } = trace;
    name = TABS.has(params.view) ? params.view : "conversation";
    trail.opened = trace.id;
    seek(found.spellings);
    if (find !== document.activeElement) find.value = params.find ?? "";
    setPlace(trace.task_id || shortID(trace.id),
      trace.run && h("a", { href: href("", { run: trace.run }) }, `run ${shortID(trace.run)}`),
      h("button.quiet.mono", { title: "Copy the rollout's ID", onclick: () => copy(trace.id) }, shortID(trace.id)));
    redraw(head, { trace: summary, models, agents, group, forks, view: params.view, find: params.find }, heading);
    const badges = { interventions: rollout.interventions.length, graph: rollout.leaves.length > 1 && rollout.leaves.length, forks: forks < 100 && forks };
    // The place changes without a load, so a tab works out its link when it is clicked.
    redraw(tabs, [name, badges], () => [...TABS.keys()].map((tab) =>
      h("a", { href: tabLink(tab), "aria-current": tab === name, onclick: ({ currentTarget }) => void (currentTarget.href = tabLink(tab)) },
        tab[0].toUpperCase() + tab.slice(1), badges[tab] > 0 && h("span.badge", badges[tab]))));

    if (!views.has(name)) views.set(name, TABS.get(name)());
    const view = views.get(name);
    if (live && rollout === before && !view.isOfOthers) return null;
    const place = live ? current().params : params; // the reader may have moved during the load
    const node = place.node ?? [...rollout.turnOf.keys()][place.turn - 1]?.toString();
    const settle = await view.show(rollout, { ...params, node, leaf: place.leaf, found }, live, signal);
    if (view.root.parentNode !== body) fill(body, view.root);
    return settle;
  }

  function move(ids, by, where) {
    const id = ids.includes(rollout.trace.id) && step(ids, rollout.trace.id, by);
    const { view, find } = current().params;
    if (id && id !== rollout.trace.id) go(href("rollout", { id, view, find }));
    else toast(`No ${by > 0 ? "next" : "previous"} rollout in the ${where}`);
  }

  function compare() {
    const other = rival(rollout.trace, group);
    if (other) go(href("compare", { id: rollout.trace.id, with: other }));
    else toast("This rollout is alone in its group");
  }

  const keys = () => [
    ["This view", views.get(name)?.keys ?? []],
    ["Rollout", [
      [["1", "2", "3", "4", "5", "6", "7"], "Switch view", (i) => go(tabLink([...TABS.keys()][i]))],
      [["J", "K"], "Next or previous rollout in the list", (back) => move(trail.ids, back ? -1 : 1, "list")],
      [["[", "]"], "Previous or next rollout in the group", (next) => move(group.map((r) => r.id), next ? 1 : -1, "group")],
      [["c"], "Compare with another of the group", compare],
      [["/"], "Find", () => (find.focus(), find.select())],
    ]],
  ];
  return { root, load, keys };
}
