// What a call did to files: a diff of each that it changed, and the watched ones that it opened.
import { get } from "./api.js";
import { diff } from "./diff.js";
import { fold, h, lazily, pill } from "./dom.js";
import { plural } from "./format.js";
import { visible } from "./text.js";

// A call's first files are open. The rest are a click away.
const OPEN = 3;
const TYPES = new Map([[0o040000, "folder"], [0o120000, "link"], [0o010000, "pipe"]]);
const KINDS = { added: "completed", deleted: "failed", modified: "model" };

const texts = new Map(); // by hash, so that a live update need not fetch them again
const typeOf = (file) => TYPES.get((file?.mode ?? 0) & 0o170000);
const permissions = (file) => (file.mode & 0o7777).toString(8);
const absent = (text) => h("p.absent", text);

function changed({ before, after }) {
  // A link's text is its target. Where there is no file, there is no text.
  const [was, is] = [before, after].map((file) => (file?.hash ? texts.get(file.hash) : file?.target ?? ""));
  if (was === null || is === null) return absent("It is not text.");
  const lines = (text) => (was.endsWith("\n") === is.endsWith("\n") || !was || !is ? text.replace(/\n$/, "") : text);
  return [
    before && after && before.mode !== after.mode && absent(`Permissions ${permissions(before)} → ${permissions(after)}`),
    was !== is ? diff(was ? lines(was) : null, is ? lines(is) : null) : !(before && after) && absent("Empty"),
  ];
}

function body(edit) {
  if (edit.undiffed) return absent(edit.undiffed);
  const lacking = [edit.before?.hash, edit.after?.hash].filter((hash) => hash && !texts.has(hash));
  if (!lacking.length) return changed(edit);
  return lazily(h(".loading"), async () => {
    try {
      for (const hash of lacking) texts.set(hash, await get("contents", { hash }));
      return changed(edit);
    } catch (error) {
      return absent(error.message);
    }
  });
}

/** `entry` is the call's line in the ledger, `files` has the first of its changes in full, and `together` counts the calls that share them. */
export function effects(entry, { files = [], together } = {}) {
  const [changes, touched] = [entry?.changes ?? [], entry?.touched ?? []];
  if (!changes.length && !touched.length) return null;
  const byPath = new Map(files.map((edit) => [edit.path, edit]));
  const listed = changes.filter((change, i) => byPath.has(change.path) || i < OPEN);
  const file = ({ path, kind }, i) => {
    const edit = byPath.get(path) ?? { undiffed: "Its contents were not kept." };
    const title = [h("code", visible(path)), pill(KINDS[kind], kind), h("span.dim", typeOf(edit.after ?? edit.before))];
    return fold(".file", title, () => body(edit), i < OPEN);
  };
  return h(".effects",
    together && h("p.absent.together", `Done by ${together} calls together. This agent does not show which of them did what.`),
    touched.length > 0 && h(".touched", pill("interceptor", "opened, watched"), touched.map((path) => h("code", visible(path)))),
    listed.map(file),
    changes.length > listed.length && absent(`and ${plural(changes.length - listed.length, "more file")}`));
}
