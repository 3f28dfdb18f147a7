// What a question and an answer look like. A view is updated in place, so that a selection, the
// focus and a code block's scroll outlast each new token.

import { button, copyButton, el, onEnter } from "./dom.js";
import { parse } from "./markdown.js";
import { pictureTray, pictureView } from "./pictures.js";
import { isEmpty, versionsOf } from "./thread.js";

const ENDINGS = {
  stopped: "Stopped",
  length: "Cut off at the most tokens allowed",
  undefined: "Unfinished", // its tab was closed, or is another one
};

/** `actions` has `choose` and `edit`, which take the message. */
export function questionView(actions) {
  let message = null;
  const gallery = el("div", { class: "gallery" });
  const text = el("div", { class: "text", dir: "auto" });
  const versions = versionsView(actions);
  const edit = button("Edit", openEditor, { class: "edit" });
  const copy = copyButton(() => message.content);
  const parts = [gallery, text, el("footer", {}, versions.element, copy, edit)];
  const element = el("article", { class: "question", "aria-label": "You" }, parts);

  function openEditor() {
    const box = el("textarea", { "aria-label": "Edited message", dir: "auto" }, message.content);
    const tray = pictureTray(box, message.pictures ?? []);
    const close = () => {
      element.replaceChildren(...parts);
      edit.focus();
    };
    const send = async () => {
      if (!(await tray.isReady()) || !box.isConnected) return;
      const question = { content: box.value, pictures: tray.pictures() };
      if (!isEmpty(question) && actions.edit(message, question)) close();
    };
    const onkeydown = (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation();
      close();
    };
    const buttons = [button("Cancel", close), button("Send", send, { class: "primary" })];
    const row = el("div", { class: "buttons" }, tray.attach, buttons);
    const attributes = { class: "editor", onkeydown, ondrop: tray.ondrop };
    element.replaceChildren(el("div", attributes, tray.element, box, row));
    onEnter(box, send);
    box.focus();
    box.selectionStart = box.value.length;
  }

  function update(chat, latest, { isBusy }) {
    if (latest !== message) {
      if (!text.isConnected) element.replaceChildren(...parts);
      gallery.replaceChildren(...(latest.pictures ?? []).map(pictureView));
    }
    message = latest;
    text.hidden = copy.hidden = !message.content.trim();
    patch(text, [message.content]);
    versions.update(chat, message, isBusy);
    edit.disabled = isBusy;
  }
  return { element, update };
}

/** `actions` has `choose`, `retry` and `retryShorter`, which take the message, and `newChat`. */
export function answerView(actions) {
  let message = null;
  const [thought, text] = [markdownView("thought"), markdownView("text")];
  const summary = el("summary");
  const showThought = () => thought.update(reasoning.open ? message.reasoning : "");
  const reasoning = el("details", { ontoggle: showThought }, summary, thought.element);
  const [waiting, facts] = [el("p", { class: "waiting muted" }), el("span", { class: "facts" })];
  const trouble = el("span");
  const shorten = button("Leave out the oldest turns", () => actions.retryShorter(message));
  const startOver = button("New chat", actions.newChat);
  const notice = el("p", { class: "notice" }, trouble, el("span", {}, shorten, startOver));
  const versions = versionsView(actions);
  const copy = copyButton(() => message.content);
  const retry = button("Retry", () => actions.retry(message));
  const footer = el("footer", {}, versions.element, copy, retry, facts);
  const parts = [reasoning, text.element, waiting, notice, footer];
  const element = el("article", { class: "answer", "aria-label": "Answer" }, parts);

  function update(chat, latest, { isBusy, isFirst, isLast, waitsFor }) {
    message = latest;
    const isWriting = isBusy && isLast;
    element.ariaBusy = isWriting;
    reasoning.hidden = !message.reasoning.trim();
    patch(summary, [isWriting && !message.content ? "Reasoning…" : "Reasoning"]);
    showThought();
    text.update(message.content);
    waiting.hidden = !(isWriting && waitsFor);
    patch(waiting, [waitsFor ?? ""]);
    notice.hidden = !troubleOf(message);
    patch(trouble, [troubleOf(message)]);
    startOver.hidden = !isOutOfContext(message);
    shorten.hidden = startOver.hidden || chat.settings.truncation || isFirst;
    footer.hidden = isWriting;
    copy.hidden = !message.content;
    retry.disabled = shorten.disabled = isBusy;
    versions.update(chat, message, isBusy);
    patch(facts, factsOf(message));
  }
  return { element, update };
}

const isOutOfContext = ({ finish, error }) =>
  finish === "context" || error?.code === "context_length_exceeded";

export function troubleOf(answer) {
  if (answer.finish === "context") return "The model's context is full, so the answer is cut off.";
  if (!isOutOfContext(answer)) return answer.error?.message ?? "";
  const cause = answer.error.message.replace(/^messages: /, "");
  return `The model's context is full: ${cause}. Edit a long question, or start a new chat.`;
}

function factsOf({ model, finish, usage, timings, nDropped }) {
  const rate = (perSecond) => `${perSecond.toFixed(perSecond < 100 ? 1 : 0)} tokens/s`;
  const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
  const { prompt_per_second: reading, predicted_per_second: writing } = timings ?? {};
  const facts = [
    ENDINGS[finish],
    writing && rate(writing),
    usage && count(usage.completion_tokens, "token"),
    reading && `prompt of ${usage.prompt_tokens.toLocaleString("en")} at ${rate(reading)}`,
    nDropped && `${count(nDropped, "old message")} left out`,
    model,
  ];
  return facts.filter(Boolean).map((fact) => ({ tag: "span", children: [fact], attributes: {} }));
}

function versionsView(actions) {
  let [versions, at] = [[], 0];
  const step = (by) => () => actions.choose(versions.at((at + by) % versions.length));
  const earlier = button("‹", step(-1), { "aria-label": "Previous version" });
  const later = button("›", step(1), { "aria-label": "Next version" });
  const place = el("span");
  const element = el("span", { class: "versions" }, earlier, place, later);

  function update(chat, message, isBusy) {
    versions = versionsOf(chat, message);
    at = versions.indexOf(message);
    element.hidden = versions.length < 2;
    earlier.disabled = later.disabled = isBusy;
    patch(place, [`${at + 1}/${versions.length}`]);
  }
  return { element, update };
}

export function markdownView(name) {
  let shown = "";
  const element = el("div", { class: `markdown ${name}`, dir: "auto" });
  const update = (text) => text === shown || patch(element, parse((shown = text)));
  return { element, update };
}

const made = new WeakMap(); // for an element of a tree: what it is, and where its children go
const kindOf = ({ tag, attributes }) => JSON.stringify([tag, attributes]);

/** Makes an element's children those of a tree, and touches only what differs. */
function patch(parent, nodes) {
  let old = parent.firstChild;
  for (const node of nodes) {
    const isText = typeof node === "string";
    const fits = isText ? old instanceof Text : made.get(old)?.kind === kindOf(node);
    const child = fits ? old : isText ? new Text() : create(node);
    if (!fits) old ? old.replaceWith(child) : parent.append(child);
    if (!isText) patch(made.get(child).inner, node.children);
    else if (!node.startsWith(child.data)) child.data = node;
    else if (node.length > child.length) child.appendData(node.slice(child.length));
    old = child.nextSibling;
  }
  while (old?.nextSibling) old.nextSibling.remove();
  old?.remove();
}

function create(node) {
  const inner = el(node.tag, node.attributes);
  let outer = inner;
  if (node.tag === "table") outer = el("div", { class: "table" }, inner);
  if (node.tag === "pre") {
    const language = el("span", {}, inner.dataset.language);
    const header = el("header", {}, language, copyButton(() => inner.textContent));
    outer = el("div", { class: "code", dir: "ltr" }, header, inner);
  }
  made.set(outer, { kind: kindOf(node), inner });
  return outer;
}
