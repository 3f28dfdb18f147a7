// The Chat tab. The address names the chat on show, and an answer goes on while another is shown.

import { write } from "./answer.js";
import { byId, confirmed, el, hasKeyboard, onEnter } from "./dom.js";
import { answerView, questionView, troubleOf } from "./message.js";
import * as models from "./models.js";
import { MAX_PICTURES, pictureTray } from "./pictures.js";
import * as store from "./store.js";
import * as thread from "./thread.js";

const DRAW_MS = 80; // between drawings of an answer, since the model needs the same cores
const SAVE_MS = 1000; // the most of an answer that closing its tab loses
const SAVED_BYTES_PER_MS = 2000; // a save writes the chat's pictures again, so it waits longer
const MAX_BODY_BYTES = 32 * 2 ** 20; // the server's limit
const NEAR_END = 40; // pixels; a reader who has scrolled further up is left there

const [draft, settings, scroller] = ["draft", "settings", "scroller"].map(byId);
const tray = pictureTray(draft, [], checkDraft);
const writing = new Map(); // for each chat that is being answered: { stop, waitsFor }
let chat = thread.newChat({});
let views = [];

// What the user does

const actions = {
  choose(message) {
    thread.choose(chat, message);
    checkDraft();
    draw();
    save(chat);
  },
  edit: (message, question) => ask(message.parent, question),
  retry: (message) => ask(message.parent),
  retryShorter(message) {
    settings.elements.truncation.checked = true;
    readSettings();
    ask(message.parent);
  },
  newChat() {
    if (location.hash) history.pushState(null, "", location.pathname);
    show(thread.newChat(chat.settings));
    draft.focus();
  },
};

/** Answers the message at `parent`, or a new question under it. Says whether it began. */
function ask(parent, question) {
  if (writing.has(chat)) return false;
  if (!settings.checkValidity()) {
    setPanel("settings");
    return settings.reportValidity();
  }
  const refusal = refusalOf(parent, question);
  setText("refusal", refusal);
  if (refusal) return false;
  if (question) thread.addQuestion(chat, parent, question);
  answer(chat, thread.addAnswer(chat, question ? chat.last : parent, models.select.value));
  setPanel(null);
  scroller.scrollTop = scroller.scrollHeight;
  if (hasKeyboard()) queueMicrotask(() => draft.focus()); // the pressed button is about to go
  return true;
}

/** Why the server would not take the pictures, said while the question can still be changed. */
function refusalOf(parent, question) {
  const earlier = thread.threadOf({ ...chat, last: parent });
  const messages = question ? [...earlier, question] : earlier;
  const [pictures, model] = [thread.picturesIn(messages), models.select.value];
  if (!pictures.length) return "";
  const remedy = thread.picturesIn(earlier).length ? "start a new chat" : "remove them";
  if (models.cardOf(model)?.sees_pictures === false) {
    return `${model} cannot see pictures. Choose a model that can, or ${remedy}.`;
  }
  const advice = "Remove some pictures, or start a new chat.";
  if (pictures.length > MAX_PICTURES && !chat.settings.truncation) {
    return `A chat may have up to ${MAX_PICTURES} pictures. ${advice}`;
  }
  const texts = JSON.stringify([chat.settings, messages.map((each) => each.content)]);
  const framing = 100 * (1 + messages.length + pictures.length); // the JSON around each, at most
  if (thread.nBytesOf(pictures) + new Blob([texts]).size + framing <= MAX_BODY_BYTES) return "";
  return `This chat is too large to send: the limit is ${MAX_BODY_BYTES / 2 ** 20} MiB. ${advice}`;
}

const drafted = () => ({ content: draft.value, pictures: tray.pictures() });

function checkDraft() {
  setText("refusal", refusalOf(chat.last, drafted()));
}

async function answer(asked, message) {
  const controller = new AbortController();
  const state = { stop: () => controller.abort(), waitsFor: "Waiting for the server…" };
  const saveMs = SAVE_MS + thread.nBytesOf(thread.picturesIn(asked.messages)) / SAVED_BYTES_PER_MS;
  const saveSoon = throttled(() => writing.get(asked) === state && save(asked), saveMs);
  writing.set(asked, state);
  announce("");
  draw();
  save(asked);
  await write(message, thread.requestOf(asked, message.model), controller.signal, (waitsFor) => {
    state.waitsFor = waitsFor;
    drawSoon();
    if (!waitsFor) saveSoon();
  });
  await save(asked);
  writing.delete(asked);
  draw();
  if (asked === chat) announce(troubleOf(message) || message.content);
  if (!message.error) models.refresh().then(draw, () => {}); // the model is loaded now
}

async function send() {
  if (!(await tray.isReady()) || thread.isEmpty(drafted()) || !ask(chat.last, drafted())) return;
  draft.value = "";
  tray.clear();
}

function readSettings() {
  chat.settings = Object.fromEntries(new FormData(settings));
  draw();
}

async function exportChat() {
  const dialog = byId("export-dialog");
  await confirmed(dialog);
  const suffix = dialog.returnValue;
  if (!suffix) return;
  const request = thread.requestOf(chat, thread.threadOf(chat).at(-1).model);
  const text = suffix === "md" ? thread.markdownOf(chat) : `${JSON.stringify(request, null, 2)}\n`;
  const name = chat.title.match(/[\p{L}\p{M}\p{N}]+/gu)?.slice(0, 8).join("-") ?? "chat";
  const href = URL.createObjectURL(new Blob([text]));
  el("a", { href, download: `${name}.${suffix}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000); // a browser may first ask where to put it
}

async function deleteChat() {
  const doomed = chat;
  if (!(await confirmed(byId("delete-dialog")))) return;
  writing.get(doomed)?.stop();
  await store.remove(doomed).catch(() => alert("This browser would not delete the chat."));
  history.replaceState(null, "", location.pathname);
  actions.newChat();
}

function onEscape(event) {
  if (event.key !== "Escape" || event.isComposing) return;
  if (byId("chat").hidden || document.querySelector("dialog[open]")) return;
  const { panel } = byId("chat").dataset;
  if (panel) byId(`show-${panel}`).focus();
  else writing.get(chat)?.stop();
  setPanel(null);
}

// Which chat is on show

async function save(changed) {
  if (!changed.messages.length) return;
  await store.save(changed);
  const hash = `#${changed.id}`;
  if (changed === chat && location.hash !== hash) history.replaceState(null, "", hash);
  await drawList();
}

async function showAddressed() {
  const id = location.hash.slice(1);
  const found = [...writing.keys()].find((each) => each.id === id) ?? (await store.load(id));
  if (id === location.hash.slice(1)) show(found ?? thread.newChat(chat.settings));
}

function show(chosen) {
  [chat, views] = [chosen, []];
  byId("messages").replaceChildren();
  fillSettings();
  chooseModel(chat);
  checkDraft();
  setPanel(null);
  draw();
  drawList();
  scroller.scrollTop = scroller.scrollHeight;
}

const chooseModel = (like) => models.choose(thread.threadOf(like).at(-1)?.model);

/** Follows what another tab does to the chat on show, unless there is work here to lose. */
async function follow(id) {
  drawList();
  if (id !== chat.id) return;
  const stored = await store.load(id);
  const isEdited = byId("messages").querySelector(".editor");
  if (id !== chat.id || isEdited || writing.has(chat) || store.unsaved.has(chat)) return;
  if (!stored) return showAddressed();
  chat = stored;
  fillSettings();
  draw();
}

// Drawing

function draw() {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END;
  const [messages, state] = [thread.threadOf(chat), writing.get(chat)];
  for (const view of views.splice(messages.length)) view.element.remove();
  for (const [at, message] of messages.entries()) {
    if (!views[at]) {
      views[at] = (message.role === "user" ? questionView : answerView)(actions);
      byId("messages").append(views[at].element);
    }
    const place = { isFirst: at < 2, isLast: at === messages.length - 1 };
    views[at].update(chat, message, { ...place, isBusy: !!state, waitsFor: state?.waitsFor });
  }
  byId("welcome").hidden = messages.length > 0;
  byId("export").disabled = byId("delete").disabled = !messages.length;
  byId("system").hidden = !chat.settings.system?.trim();
  byId("show-settings").classList.toggle("changed", Object.values(chat.settings).some(Boolean));
  setText("system", chat.settings.system ?? "");
  setText("chat-title", chat.title || "New chat");
  setText("about-model", aboutModel());
  setText("send", state ? "Stop" : "Send");
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

const drawSoon = throttled(draw, DRAW_MS);

function aboutModel() {
  const card = models.cardOf(models.select.value) ?? {};
  const length = card.max_model_len?.toLocaleString("en");
  const sentences = [
    length && `${card.id} has a context of ${length} tokens.`,
    card.sees_pictures && "It can see pictures.",
    card.is_loaded === false && "It is not loaded yet, so its first answer can take a while.",
  ];
  return sentences.filter(Boolean).join(" ");
}

let listed = "";

async function drawList() {
  const chats = (await store.list()).map(({ id, title }) => [id, title, id === chat.id]);
  drawStorageNotice();
  if (listed === (listed = JSON.stringify(chats))) return;
  const focused = document.activeElement.closest("#chat-list a")?.hash;
  const links = chats.map(([id, title, isShown]) =>
    el("a", { href: `#${id}`, title, dir: "auto", "aria-current": isShown && "page" }, title),
  );
  byId("chat-list").replaceChildren(...links.map((link) => el("li", {}, link)));
  links.find((link) => link.hash === focused)?.focus();
}

function drawStorageNotice() {
  const [error] = store.unsaved.values();
  const message =
    error?.name === "QuotaExceededError"
      ? "This browser's storage is full, so the latest messages are not saved. " +
        "Delete some chats, or export what you want to keep."
      : "This browser does not let the page save chats. Export what you want to keep.";
  setText("storage-notice", store.unsaved.size ? message : "");
}

function fillSettings() {
  for (const field of settings.elements) {
    const value = chat.settings[field.name] ?? "";
    if (field.type === "checkbox") field.checked = Boolean(value);
    else if (field.value !== value) field.value = value;
  }
}

/** Opens "settings", or on a narrow screen "chats", and closes the other. */
function setPanel(name) {
  byId("chat").dataset.panel = name ?? "";
  for (const each of ["chats", "settings"]) byId(`show-${each}`).ariaExpanded = each === name;
}

function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

/** A screen reader hears an answer once, at its end, and not token by token. */
const announce = (text) => setText("announcement", text);

/** Calls `work` soon after it is asked for. Slow work waits longer, so the page stays usable. */
function throttled(work, milliseconds) {
  let [timer, cost] = [null, 0];
  const run = () => {
    const start = performance.now();
    work();
    [timer, cost] = [null, performance.now() - start];
  };
  return () => (timer ??= setTimeout(run, Math.max(milliseconds, 10 * cost)));
}

/** `modelsListed` resolves once the server has named its models, or has failed to. */
export async function mount(modelsListed) {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (writing.has(chat)) writing.get(chat).stop();
    else send();
  };
  onEnter(draft, send);
  byId("composer").before(tray.element);
  draft.after(tray.attach);
  byId("chat").ondrop = tray.ondrop;
  byId("chat").ondragover = (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault(); // which allows a drop
  };
  draft.onkeydown = (event) => {
    if (event.key !== "ArrowUp" || draft.value) return;
    event.preventDefault();
    views.at(-2)?.element.querySelector(".edit")?.click();
  };
  settings.oninput = readSettings;
  settings.onchange = () => save(chat);
  byId("new-chat").onclick = actions.newChat;
  byId("export").onclick = exportChat;
  byId("delete").onclick = deleteChat;
  byId("chat-list").onclick = () => setPanel(null);
  for (const name of ["chats", "settings"]) {
    const toggle = byId(`show-${name}`);
    toggle.onclick = () => setPanel(toggle.ariaExpanded === "true" ? null : name);
  }
  for (const each of [draw, checkDraft]) models.select.addEventListener("change", each);
  addEventListener("keydown", onEscape);
  addEventListener("hashchange", showAddressed);
  addEventListener("beforeunload", (event) => store.unsaved.size && event.preventDefault());
  store.onChangeElsewhere(follow);

  // A visit starts with the settings and the model of the latest chat.
  draw();
  const addressed = await store.load(location.hash.slice(1));
  const recent = addressed ?? (await store.load((await store.list())[0]?.id ?? ""));
  if (recent && !chat.messages.length) show(addressed ?? thread.newChat(recent.settings));
  await modelsListed;
  if (recent) chooseModel(recent);
}
