// All state that is worth sharing is in the URL's fragment: #/PAGE?PARAMS.

export function current() {
  const [, page, query] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash);
  return { page, params: Object.fromEntries(new URLSearchParams(query)) };
}

/** The link to a page. Parameters that are null or "" are left out. */
export function href(page, params = {}) {
  const query = String(new URLSearchParams(Object.entries(params).filter(([, value]) => value != null && value !== "")));
  return `#/${page}${query && "?"}${query}`;
}

/** The link to this page with some parameters changed. */
export function amended(changes) {
  const { page, params } = current();
  return href(page, { ...params, ...changes });
}

export const go = (link) => void (location.hash = link);

/** Like go, without a step in the history. */
export const replace = (link) => location.replace(link);

/** Records the place on the page in the URL, without loading anything. */
export const note = (changes) => history.replaceState(null, "", amended(changes));

/** The last list that was shown: its link, its rollouts, how far it was scrolled, and when the newest of all had started. */
export const trail = { list: "#/", ids: [], opened: null, top: 0, newest: "" };
