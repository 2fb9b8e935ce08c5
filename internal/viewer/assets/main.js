// Shows the page that the URL names, and loads it again whenever the store changes.
//
// A page is {root, keys(), load(params, signal, live)}. Its load may be called
// any number of times; `live` says that the store changed, and not the URL.
import { get, store } from "./api.js";
import { comparePage } from "./compare.js";
import { copy, empty, fill, h } from "./dom.js";
import { listen, showHelp } from "./keys.js";
import { listPage } from "./list.js";
import { rolloutPage } from "./rollout.js";
import { current, go, trail } from "./route.js";

const POLL_MS = 1000;
const pages = new Map([["", listPage], ["rollout", rolloutPage], ["compare", comparePage]]);
const [frame, problem, liveness, crumbs] = ["page", "problem", "live", "crumbs"].map((id) => document.getElementById(id));

let page, pageKey, loading, stale;

function setPlace(title, ...links) {
  document.title = `${title} · interpose`;
  fill(crumbs, h("a", { href: "#/" }, store.name), links);
}

function report(error) {
  problem.hidden = !error || error.status === 410; // which the page itself says
  fill(problem, error?.message);
  liveness.dataset.kind = error ? "failed" : "completed";
  fill(liveness, error ? "offline" : "live");
}

function explain(error) {
  setPlace("Nothing to show");
  const title = { 400: "This link is not valid", 404: "Not found", 410: "No store" }[error.status];
  const back = h("a", { href: "#/" }, "Show all rollouts");
  fill(frame, empty(title ?? "Something went wrong", error.message, h("br"), back));
}

async function load(live) {
  loading?.abort();
  const { signal } = (loading = new AbortController());
  const route = current();
  const key = JSON.stringify([route.page, route.params.id, route.params.with]);
  if (live || key !== pageKey) stale = false; // either reads the store afresh
  if (key !== pageKey) [page, pageKey] = [pages.get(route.page)?.(setPlace), key];
  frame.ariaBusy = !live;
  try {
    if (!page) throw Object.assign(new Error("There is no such page."), { status: 404 });
    // A page is attached once it has something to show, and may then scroll.
    const settle = await page.load(route.params, signal, live && page.root.isConnected);
    signal.throwIfAborted();
    if (!page.root.isConnected) fill(frame, page.root);
    settle?.();
  } catch (error) {
    stale ||= live || !signal.aborted;
    if (signal.aborted) return;
    if (live && page?.root.isConnected) report(error);
    else explain(error);
  }
  frame.ariaBusy = false;
  loading = null;
}

/** Forgets all that was of the store's earlier file. */
function startAfresh() {
  pageKey = null;
  Object.assign(trail, { ids: [], opened: null, top: 0, newest: "" });
  return load(false);
}

async function poll() {
  const started = performance.now();
  try {
    if (!document.hidden && !loading) {
      const state = await get("state");
      report(null);
      const isAnother = state.opened !== store.opened;
      stale ||= state.revision !== store.revision || (state.unindexed !== store.unindexed && "q" in current().params);
      Object.assign(store, { index_error: null }, state);
      if (isAnother) await startAfresh();
      else if (stale && !loading) await load(true);
    }
  } catch (error) {
    report(error);
    if (error.status === 410) explain(error), (store.opened = null);
  }
  // However large the store, an open page takes at most a fifth of a core from a run.
  setTimeout(poll, Math.max(POLL_MS, 4 * (performance.now() - started)));
}

function switchTheme() {
  const shown = document.documentElement.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  document.documentElement.dataset.theme = localStorage.theme = shown === "dark" ? "light" : "dark";
}

const copyLink = () => copy(location.href);
const sections = () => [
  ...(page?.root.isConnected ? page.keys() : []),
  ["Anywhere", [
    [["u"], "Back to the list", () => go(trail.list)],
    [["y"], "Copy a link to this place", copyLink],
    [["t"], "Light or dark", switchTheme],
    [["?"], "This help", () => showHelp(sections())],
  ]],
];

if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
document.getElementById("link").addEventListener("click", copyLink);
document.getElementById("theme").addEventListener("click", switchTheme);
document.getElementById("shortcuts").addEventListener("click", () => showHelp(sections()));
// In a narrow window the side list is a drawer, which a choice in it closes.
const drawer = (open) => (document.getElementById("side").ariaExpanded = open);
document.getElementById("side").addEventListener("click", ({ target }) => drawer(target.ariaExpanded !== "true"));
frame.addEventListener("click", () => drawer(false));
addEventListener("hashchange", () => load(false));
listen(sections);

Object.assign(store, await get("state").catch(report));
await load(false);
poll();
