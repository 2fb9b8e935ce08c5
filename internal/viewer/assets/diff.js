// A unified diff by lines, with the changed words marked.
import { h, unfoldable } from "./dom.js";
import { plural } from "./format.js";
import { visible } from "./text.js";

const CONTEXT = 2;
const MAX_LINES = 60;
// Beyond this many pairs of pieces, the changed middle is shown as one removal and one addition.
const MAX_PAIRS = 4e6;

/** The edits that turn list a into list b, as runs of {op: " " | "-" | "+", items}. */
function edits(a, b) {
  const runs = [];
  const emit = (op, item) => (runs.at(-1)?.op === op ? runs.at(-1).items.push(item) : runs.push({ op, items: [item] }));
  let [head, endA, endB] = [0, a.length, b.length];
  while (head < endA && head < endB && a[head] === b[head]) emit(" ", a[head++]);
  while (endA > head && endB > head && a[endA - 1] === b[endB - 1]) endA--, endB--;

  const [n, m] = [endA - head, endB - head];
  let [i, j] = [0, 0];
  if (n * m <= MAX_PAIRS) {
    const common = new Uint16Array((n + 1) * (m + 1));
    const cell = (x, y) => x * (m + 1) + y;
    for (let x = n - 1; x >= 0; x--) {
      for (let y = m - 1; y >= 0; y--) {
        common[cell(x, y)] = a[head + x] === b[head + y] ? common[cell(x + 1, y + 1)] + 1 : Math.max(common[cell(x + 1, y)], common[cell(x, y + 1)]);
      }
    }
    while (i < n && j < m) {
      if (a[head + i] === b[head + j]) emit(" ", a[head + i++]), j++;
      else if (common[cell(i + 1, j)] >= common[cell(i, j + 1)]) emit("-", a[head + i++]);
      else emit("+", b[head + j++]);
    }
  }
  while (i < n) emit("-", a[head + i++]);
  while (j < m) emit("+", b[head + j++]);
  while (endA < a.length) emit(" ", a[endA++]);
  return runs;
}

const words = (text) => text.match(/[\p{L}\p{N}_]+|[^]/gu) ?? [];
const line = (op, ...content) => h(".diff-line", { "data-op": op }, content);

/** A removed and an added line. Words are marked only if the lines are mostly alike. */
function pair(before, after) {
  const runs = edits(words(before), words(after)).map(({ op, items }) => ({ op, text: items.join("") }));
  const kept = runs.reduce((sum, run) => sum + (run.op === " " ? run.text.length : 0), 0);
  if (kept < 0.5 * Math.min(before.length, after.length)) return [line("-", visible(before)), line("+", visible(after))];
  const side = (op, tag) => line(op, runs.map((run) => (run.op === " " ? visible(run.text) : run.op === op && h(tag, visible(run.text)))));
  return [side("-", "del"), side("+", "ins")];
}

/** A side that is null has no lines. */
export function diff(before, after) {
  const runs = edits(before?.split("\n") ?? [], after?.split("\n") ?? []);
  const rows = []; // each makes its lines when it is shown
  const plain = (op, items) => items.forEach((text) => rows.push(() => line(op, visible(text))));
  for (let i = 0; i < runs.length; i++) {
    const { op, items } = runs[i];
    const next = runs[i + 1];
    if (op === "-" && next?.op === "+" && next.items.length === items.length) {
      items.forEach((text, k) => rows.push(() => pair(text, next.items[k])));
      i++;
    } else if (op === " " && items.length > 2 * CONTEXT + 1) {
      const [head, tail] = [i > 0 ? CONTEXT : 0, next ? CONTEXT : 0];
      plain(op, items.slice(0, head));
      rows.push(() => line("…", `${plural(items.length - head - tail, "line")} unchanged`));
      plain(op, items.slice(items.length - tail));
    } else {
      plain(op, items);
    }
  }
  const element = h(".diff");
  const more = rows.length > MAX_LINES && h("button.more", { onclick: () => (element.open = true) }, "Show the whole diff");
  return unfoldable(element, "diff", (open) => (open ? rows.map((row) => row()) : [rows.slice(0, MAX_LINES).map((row) => row()), more]));
}
