const token = new URLSearchParams(location.search).get("token");

/** What the server last said of the store: {name, path, opened, revision, unindexed, index_error}. */
export const store = {};

// A reply waits while a button is down, or the redraw that follows it would swallow the click.
let released;
addEventListener("pointerdown", () => {
  released = new Promise((resolve) => {
    addEventListener("pointerup", () => setTimeout(resolve), { once: true });
    setTimeout(resolve, 500);
  });
});

/** Fetches JSON. A failure is an Error with the server's message, and with its status if it answered. */
export async function get(path, params = {}, signal = undefined) {
  let response;
  try {
    response = await fetch(`api/${path}?${new URLSearchParams(params)}`, {
      headers: { Authorization: `Bearer ${token}` },
      signal,
    });
  } catch (error) {
    throw signal?.aborted ? error : new Error("The viewer does not answer. Is `interpose view` still running?");
  }
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  const data = await response.json();
  await released;
  signal?.throwIfAborted();
  return data;
}
