// The chats of this browser, in IndexedDB. Its transactions keep tabs from undoing each other.

const otherTabs = new BroadcastChannel("simdrt.chats");
const deleted = new WeakSet(); // or the end of an answer would bring its chat back

/** Chats that the browser would not take. They last as long as the tab, each with its error. */
export const unsaved = new Map();

/** Not `randomUUID`, which a page lacks over plain HTTP from another machine. */
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function onChangeElsewhere(listener) {
  otherTabs.onmessage = ({ data: id }) => listener(id);
}

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

function openDatabase() {
  const request = indexedDB.open("simdrt", 1);
  request.onupgradeneeded = () => {
    const chats = request.result.createObjectStore("chats", { keyPath: "id" });
    chats.createIndex("list", ["updated", "title"]); // so that listing reads no messages
  };
  return resultOf(request);
}

let database = null;
let queue = Promise.resolve();

/** One at a time, so that each sees what the one before it did, or failed to do. */
function transact(mode, use) {
  const done = queue.then(async () => {
    database ??= Object.assign(await openDatabase(), { onclose: () => (database = null) });
    const transaction = database.transaction("chats", mode);
    const ended = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const [result] = await Promise.all([use(transaction.objectStore("chats")), ended]);
    return result;
  });
  queue = done.catch(() => {});
  return done;
}

/** Each chat's id and title, the latest first. */
export async function list() {
  const found = new Map();
  await transact("readonly", async (chats) => {
    const request = chats.index("list").openKeyCursor();
    for (let cursor; (cursor = await resultOf(request)); cursor.continue()) {
      const [id, [updated, title]] = [cursor.primaryKey, cursor.key];
      found.set(id, { id, updated, title });
    }
  }).catch(() => {}); // the first save will say so
  for (const chat of unsaved.keys()) found.set(chat.id, chat);
  return [...found.values()].sort((a, b) => b.updated - a.updated);
}

export const load = async (id) =>
  [...unsaved.keys()].find((chat) => chat.id === id) ??
  transact("readonly", (chats) => resultOf(chats.get(id))).catch(() => undefined);

/** A chat that another tab changed since it was read becomes a copy, so that both are kept. */
export async function save(chat) {
  const revision = newId();
  try {
    await transact("readwrite", async (chats) => {
      const stored = await resultOf(chats.get(chat.id));
      if (deleted.has(chat)) return;
      if (stored && stored.revision !== chat.revision) {
        Object.assign(chat, { id: newId(), title: `${chat.title} (copy)` });
      }
      chats.put({ ...chat, revision });
      chats.transaction.addEventListener("complete", () => (chat.revision = revision));
    });
    unsaved.delete(chat);
    otherTabs.postMessage(chat.id);
  } catch (error) {
    if (!deleted.has(chat)) unsaved.set(chat, error);
  }
}

export async function remove(chat) {
  deleted.add(chat);
  unsaved.delete(chat);
  if (chat.revision) await transact("readwrite", (chats) => chats.delete(chat.id));
  otherTabs.postMessage(chat.id);
  for (const each of [...unsaved.keys()]) await save(each); // there may be room now
}
