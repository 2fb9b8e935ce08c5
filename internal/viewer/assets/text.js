// Shows recorded text: as text, clipped if it is long, with nothing invisible.
import { fill, h, unfoldable } from "./dom.js";
import { plural } from "./format.js";

// Controls and the characters that hide or reorder text, which could make a command look like another.
// The two joiners are let through between letters or emoji that are not ASCII, where they do honest work.
const HIDDEN = /((?![\t\n\u200c\u200d]|\r\n)[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\u{e0000}-\u{e007f}]|(?<![^\0-\x7f\u200c\u200d])[\u200c\u200d])/u;

const LINE = 160; // the characters that count as a line

let sought = null;

// A match in a script with spaces is a whole word.
const WORDLIKE = /[\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}\d]/u;

/** Sets what is highlighted in all text made from now on: the spellings in which the server found a query. */
export function seek(spellings) {
  const afterColour = String.raw`(?<=\[[\d;]*m)`; // a terminal's code ends with a letter
  const pattern = (text) => (WORDLIKE.test(text[0]) ? `(?:(?<!${WORDLIKE.source})|${afterColour})` : "")
    + text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&") + (WORDLIKE.test(text.at(-1)) ? `(?!${WORDLIKE.source})` : "");
  sought = spellings?.length ? new RegExp(`(${spellings.toSorted((a, b) => b.length - a.length).map(pattern).join("|")})`, "iu") : null;
}

export const matches = (text) => sought?.test(text) ?? false;

const alternate = (text, pattern, between, match) => text.split(pattern).map((piece, i) => (i % 2 ? match(piece) : between(piece)));
const highlighted = (text) => (sought ? alternate(text, sought, String, (word) => h("mark", word)) : text);

export function visible(text, highlight = true) {
  return alternate(text, HIDDEN, highlight ? highlighted : String, (char) => h("span.escape", `U+${char.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`));
}

/** A block of text. It shows about `lines` lines from the two ends until it is asked for the middle, or it has a match. */
export function block(selector, text, lines = 12) {
  const element = h(`.text${selector}`);
  const last = Math.floor(lines / 4);
  const head = text.slice(0, (lines - last) * LINE).split("\n", lines - last).join("\n");
  const tail = last ? text.slice(Math.max(head.length, text.length - last * LINE)).split("\n").slice(-last).join("\n") : "";
  const middle = text.slice(head.length, text.length - tail.length);
  const hidden = middle.split("\n").length - 2;
  if ((middle.length < 2 * LINE && hidden <= 2) || matches(text)) return fill(element, visible(text));
  const label = hidden > 2 ? plural(hidden, "more line") : plural(middle.length, "more character");
  const cut = (within) => within && h("span.dim", "…");
  const more = h("button.more", { onclick: () => (element.open = true) }, `Show ${label}`);
  return unfoldable(element, head.slice(0, 80), (open) => (open ? visible(text) : [
    visible(head), cut(!middle.startsWith("\n")), more, cut(tail && !middle.endsWith("\n")), visible(tail),
  ]));
}

export const json = (value, lines = 40) => block(".code", JSON.stringify(value, null, 2), lines);
