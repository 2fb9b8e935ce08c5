// The list of runs and rollouts.
import { get, store } from "./api.js";
import { interventionChart, rewardChart, statusChart, versionChart } from "./charts.js";
import { empty, fill, h, markCurrent, pill, redraw, step } from "./dom.js";
import { count, plural, reward, short, shortID, took, when } from "./format.js";
import { keepingPlace } from "./place.js";
import { amended, current, go, href, replace, trail } from "./route.js";

const PAGE = 100;
const RUNS_SHOWN = 200;
const STATUSES = ["open", "completed", "terminated", "truncated", "timeout", "interrupted", "failed"];

const filtered = (changes) => amended({ ...changes, page: null });
const open = (id) => href("rollout", { id, find: current().params.q });
export const statusPill = (r) => pill(r.status, r.cause ? `${r.status}: ${r.cause}` : r.status);
export const rewardText = (value) => h("span.reward", { "data-sign": value == null ? "none" : Math.sign(value) }, reward(value));

const columns = [
  { name: "id", title: "Rollout", cell: (r) => h("a.mono", { href: open(r.id) }, shortID(r.id)) },
  { name: "task", title: "Task", sort: "task", cell: (r) => h("", r.forked_from && pill("fork"), h("b", r.task_id), h("span.dim", r.prompt)) },
  { name: "status", title: "Status", sort: "status", cell: (r) => h("span", { title: r.reason }, statusPill(r)) },
  { name: "reward.num", title: "Reward", sort: "-reward", cell: (r) => rewardText(r.reward) },
  {
    name: "stepped", title: "Interventions", sort: "-interventions",
    cell: (r) => Object.entries(r.interventions ?? {}).map(([name, n]) => pill("interceptor", n > 1 ? `${name} ×${n}` : name)),
  },
  { name: "harness", title: "Harness", sort: "harness", cell: (r) => r.harness },
  { name: "turns.num", title: "Turns", sort: "-turns", cell: (r) => count(r.turns) },
  { name: "usage.num", title: "Tokens", sort: "-tokens", cell: (r) => short(r.usage.prompt_tokens + r.usage.completion_tokens) },
  { name: "time.num", title: "Time", sort: "-duration", cell: took },
  { name: "started.num", title: "Started", sort: "-started", cell: (r) => when(r.started) },
];

function heading({ name, title, sort }, sorted) {
  const descending = sorted.startsWith("-");
  const active = sort?.replace("-", "") === sorted.replace("-", "");
  const next = !active ? sort : descending ? sorted.slice(1) : `-${sorted}`;
  return h(`th.${name}`, { "aria-sort": active && (descending ? "descending" : "ascending") },
    sort ? h("a", { href: filtered({ sort: next }) }, title) : title);
}

function table({ rollouts, params, incomplete }) {
  if (!rollouts.length && incomplete) return empty("No match so far", incomplete);
  if (!rollouts.length) {
    return Object.keys(params).some((name) => name !== "sort")
      ? empty("No rollout matches", h("a", { href: "#/" }, "Clear the filters"))
      : empty("No rollouts yet", "They appear here as soon as ", h("code", "interpose run"), " or ", h("code", "interpose serve"), " records one.");
  }
  const row = (r) => h("tr", { "data-id": r.id, onclick: (event) => event.target.closest("a") || go(open(r.id)) },
    columns.map(({ name, cell }) => h(`td.${name}`, cell(r))));
  return h("table.rollouts", h("thead", h("tr", columns.map((c) => heading(c, params.sort ?? "-started")))), h("tbody", rollouts.map(row)));
}

function runList({ runs, params }) {
  const entry = (run) => h("a", { href: filtered({ run: run.id }), "aria-current": params.run === run.id, title: run.id, "data-id": run.id },
    h(".line", h("b", shortID(run.id)), rewardText(run.mean_reward)),
    h(".line.dim", h("span", when(run.started)), h("span", count(run.rollouts))),
    h(".line", h("span", run.open > 0 && pill("open", `${count(run.open)} open`), run.failed > 0 && pill("failed", `${count(run.failed)} failed`))));
  return [
    h("h3", "Runs"),
    h("a", { href: filtered({ run: null }), "aria-current": !params.run }, h("b", "All rollouts")),
    runs.slice(0, RUNS_SHOWN).map(entry),
    runs.length > RUNS_SHOWN && h("p.dim", `and ${count(runs.length - RUNS_SHOWN)} older`),
  ];
}

/** The filter controls. They are made once, so that a refresh never disturbs typing. */
function filterBar() {
  let typing;
  const input = (name, label, props) => {
    const apply = (value) => {
      clearTimeout(typing);
      // A link from someone else's viewer has another port and token, and the same fragment.
      const pasted = /^https?:\/\/\S+\?token=\S*?(#\/\S*)$/.exec(value.trim());
      if (!field.isConnected) return;
      if (pasted) field.blur();
      replace(pasted?.[1] ?? filtered({ [name]: value.trim() }));
    };
    const field = h("input", {
      name, placeholder: label, "aria-label": label, autocomplete: "off", spellcheck: "false",
      oninput: () => {
        clearTimeout(typing);
        typing = setTimeout(() => apply(field.value), 200);
      },
      onchange: () => apply(field.value),
      onkeydown: (event) => event.key === "Enter" && (event.stopPropagation(), field.blur()),
      ...props,
    });
    return field;
  };
  const select = (name) => h("select", { name, "aria-label": name, onchange: ({ target }) => (go(filtered({ [name]: target.value })), target.blur()) });
  const fields = [
    input("q", "Search messages, calls and results"), select("status"), select("harness"), select("interceptor"), input("task", "Task"),
    input("min", "Reward ≥", { type: "number", step: "any" }), input("max", "Reward ≤", { type: "number", step: "any" }),
    input("score", "Score: name>=0.8", { oninput: null }), // half a condition is an error, so it waits for Enter
  ];
  const chips = h("span.chips");
  const choices = { status: new Set(STATUSES), harness: new Set(), interceptor: new Set() };

  function update(params, stats) {
    for (const name of Object.keys(stats?.harnesses ?? {})) choices.harness.add(name);
    for (const { interceptor } of stats?.interventions ?? []) choices.interceptor.add(interceptor);
    for (const field of fields) {
      const value = params[field.name] ?? "";
      if (choices[field.name]) {
        redraw(field, [...new Set(["", ...choices[field.name], value])], (values) => values.map((v) => h("option", { value: v }, v || `Any ${field.name}`)));
      }
      if (field !== document.activeElement) field.value = value;
      field.classList.toggle("set", value !== "");
    }
    const chip = (name) => params[name] && h("a.button.set", { href: filtered({ [name]: null }), title: "Remove this filter" }, `${name} ${shortID(params[name])} ×`);
    fill(chips, ["group", "version", "parent", "turn"].map(chip),
      Object.keys(params).some((name) => !["sort", "page", "run"].includes(name)) && h("a", { href: href("", { run: params.run, sort: params.sort }) }, "Clear"));
  }
  return { root: h(".filters", { role: "search" }, fields, chips), search: fields[0], update };
}

export function listPage(setPlace) {
  const filters = filterBar();
  const [runs, charts, rows, pager] = [h("nav.side.runs", { "aria-label": "Runs" }), h(".charts"), h(".rows"), h("footer.pager")];
  const root = h(".split.list", runs, h("main", filters.root, charts, rows, pager));
  const shown = {};
  let selected = trail.opened, summarised, total = 0, holdsBack = false;
  rows.addEventListener("scroll", () => {
    trail.top = rows.scrollTop;
    if (holdsBack && trail.top === 0 && pageNumber() === 1) store.revision = null; // so the next poll loads what is new
  });

  function select(id, scroll = true) {
    const row = [...rows.querySelectorAll("tbody tr")].find((tr) => tr.dataset.id === id);
    selected = row ? id : null;
    markCurrent(rows, row);
    if (scroll) row?.scrollIntoView({ block: "nearest" });
  }

  const pageNumber = () => Math.max(1, Math.floor(Number(current().params.page)) || 1);
  const pageLink = (n) => (n >= 1 && (n - 1) * PAGE < total ? amended({ page: n > 1 ? n : null }) : null);

  async function load(params, signal, live) {
    const { sort, page, ...filter } = params;
    const offset = (pageNumber() - 1) * PAGE;
    // A new rollout would push all others down, so a reader who is not at the top is not given it.
    const returning = !root.isConnected && trail.list === href("", params);
    const top = live ? rows.scrollTop : returning ? trail.top : 0;
    holdsBack = (live || returning) && (top > 0 || offset > 0);
    const newest = holdsBack ? trail.newest : (await get("rollouts", { sort: "-started", limit: 1 }, signal))[0]?.started ?? "";
    const wanted = JSON.stringify(filter);
    // The rows do not wait for the totals, which read every rollout that matches.
    const totals = (live || summarised !== wanted) && Promise.all([get("stats", filter, signal), get("runs", {}, signal)]);
    if (totals) totals.catch(() => {}); // reported where it is awaited
    const rollouts = await get("rollouts", { ...filter, sort: sort ?? "-started", offset, limit: PAGE, until: holdsBack ? newest : "" }, signal);
    if (live && !holdsBack && rows.scrollTop > 0) return load(params, signal, live); // the reader has left the top meanwhile
    Object.assign(trail, { list: href("", params), ids: rollouts.map((r) => r.id), newest });
    setPlace(params.run ? `Run ${shortID(params.run)}` : "Rollouts", params.run && h("span", `run ${shortID(params.run)}`));
    filters.update(params);
    const incomplete = params.q && (store.index_error ?? (store.unindexed > 0 && `The search index has ${plural(store.unindexed, "commit")} left to read.`));
    keepingPlace(rows, () => redraw(rows, { rollouts, params, incomplete }, table));
    const settle = () => {
      if (!live) rows.scrollTop = trail.top = top;
      select(selected, !live);
    };
    settle();

    if (totals) {
      const [stats, allRuns] = await totals;
      [summarised, total] = [wanted, stats.rollouts];
      filters.update(params, stats);
      Object.assign(shown, { stats, runs: allRuns });
    }
    keepingPlace(runs, () => redraw(runs, { runs: shown.runs, params }, runList));
    redraw(charts, [shown.stats, params], ([stats]) => [statusChart, rewardChart, versionChart, interventionChart].map((chart) => chart(stats, filtered)));
    const turn = (by, label) => h("a.button", { href: pageLink(pageNumber() + by) }, label);
    redraw(pager, [total, rollouts.length, params, incomplete], () => [
      h("span", rollouts.length ? `${count(offset + 1)}–${count(offset + rollouts.length)} of ` : "", plural(total, "rollout"), incomplete && `. ${incomplete}`),
      turn(-1, "← Previous"), turn(1, "Next →"),
    ]);
    // Rows that are on the screen have settled already, and the reader may have scrolled them since.
    return root.isConnected ? null : settle;
  }

  const keys = () => [["Rollouts", [
    [["j", "k"], "Next or previous rollout", (back) => select(step(trail.ids, selected, back ? -1 : 1))],
    [["g", "G"], "First or last rollout", (last) => select(trail.ids.at(last ? -1 : 0))],
    [["Enter"], "Open it", () => selected && go(open(selected))],
    [["[", "]"], "Previous or next page", (next) => go(pageLink(pageNumber() + (next ? 1 : -1)) ?? location.hash)],
    [["/"], "Search, or paste a link", () => (filters.search.focus(), filters.search.select())],
    [["x"], "Clear the filters", () => go("#/")],
  ]]];
  return { root, load, keys };
}
