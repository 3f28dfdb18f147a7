// Calls to the server. Each resolves to a Response that is ok, or throws a message fit to show.
// Paths are relative, such as "v1/models", so that the page works under a proxy's prefix.

import { byId, confirmed } from "./dom.js";

const DOWN = "The server does not answer. Is simdrt serve still running?";
const CUT_OFF = "The connection to the server was lost before the answer ended.";
const KEY_ITEM = "simdrt.key";

export const get = (path) => call(path, {});

export function post(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  return call(path, { method: "POST", body: JSON.stringify(body), headers, signal });
}

async function call(path, request) {
  for (;;) {
    const sentKey = key;
    const headers = { ...request.headers, ...(key && { Authorization: `Bearer ${key}` }) };
    // Under the page's "no-referrer", some browsers send `Origin: null`, which the server refuses.
    const options = { ...request, headers, referrerPolicy: "same-origin" };
    const response = await fetch(path, options).catch((error) => {
      throw request.signal?.aborted ? error : new Error(DOWN);
    });
    if (response.ok) return response;
    if (response.status !== 401) throw await errorIn(response);
    if (key === sentKey) await (asking ??= askForKey().finally(() => (asking = null)));
  }
}

async function errorIn(response) {
  const body = await response.json().catch(() => null); // a proxy's is not JSON
  if (body?.error?.message) return errorOf(body.error);
  return new Error(response.status >= 502 ? DOWN : `The server's status is ${response.status}.`);
}

const errorOf = ({ message, code }) => Object.assign(new Error(message), { code });

/** The objects in a stream of server-sent events, which must end with [DONE]. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(CUT_OFF);
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw errorOf(event.error);
      yield event;
    }
  }
}

// The key lasts as long as the tab: another program may have this address tomorrow.
let key = inTabStorage((storage) => storage.getItem(KEY_ITEM));
let asking = null; // one dialog for all the calls that wait

async function askForKey() {
  byId("wrong-key").hidden = !key;
  byId("key").value = "";
  if (!(await confirmed(byId("key-dialog")))) throw new Error("The server needs its API key.");
  key = byId("key").value.trim();
  inTabStorage((storage) => storage.setItem(KEY_ITEM, key));
}

function inTabStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // it is full or forbidden, and a reload will ask again
  }
}
