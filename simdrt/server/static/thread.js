// A chat as plain data. Retrying and editing lose nothing, since its messages form a tree: each has
// the index of its `parent`, and the thread on show is the path to the chat's `last`.

import { newId } from "./store.js";

const ROOT = -1;
const TITLE = /^.{0,80}/su; // in whole characters

/** `settings` are the texts of the form's fields, by their names. */
export function newChat(settings) {
  return { id: newId(), title: "", settings, messages: [], last: ROOT };
}

/** Questions and answers, in turn. */
export function threadOf({ messages, last }) {
  const thread = [];
  for (let at = last; at !== ROOT; at = messages[at].parent) thread.push(messages[at]);
  return thread.reverse();
}

export function addQuestion(chat, parent, { content, pictures }) {
  chat.title ||= TITLE.exec(content.trim() || pictures[0].name)[0].replace(/\s+/g, " ");
  chat.last = chat.messages.push({ role: "user", parent, content, pictures }) - 1;
}

export const picturesIn = (messages) => messages.flatMap((each) => each.pictures ?? []);

export const isEmpty = ({ content, pictures }) => !content.trim() && !pictures.length;

export const nBytesOf = (pictures) => pictures.reduce((sum, { url }) => sum + url.length, 0);

/** It takes the place of one that failed before its first word. */
export function addAnswer(chat, parent, model) {
  const isVoid = (each) => each.parent === parent && !each.content && !each.reasoning;
  const at = chat.messages.findIndex(isVoid);
  chat.last = at < 0 ? chat.messages.length : at;
  chat.updated = Date.now();
  chat.messages[chat.last] = { role: "assistant", parent, model, content: "", reasoning: "" };
  return chat.messages[chat.last];
}

export const versionsOf = (chat, message) =>
  chat.messages.filter((each) => each.parent === message.parent);

/** Shows the latest thread that goes through a message. */
export function choose(chat, message) {
  const below = new Set([(chat.last = chat.messages.indexOf(message))]);
  for (const [at, each] of chat.messages.entries()) {
    if (below.has(each.parent)) below.add((chat.last = at));
  }
}

/** The body for /v1/chat/completions. An empty setting is left to the server. */
export function requestOf(chat, model) {
  const { system, truncation, think, ...numbers } = chat.settings;
  const turns = [];
  for (const message of threadOf(chat).filter((each) => each.content || each.pictures?.length)) {
    // Many templates refuse two questions in a row, which an answer that failed would leave.
    if (turns.at(-1)?.[0].role === message.role) turns.at(-1).push(message);
    else turns.push([message]);
  }
  const messages = turns.map((turn) => ({ role: turn[0].role, content: contentOf(turn) }));
  if (system?.trim()) messages.unshift({ role: "system", content: system });
  const request = { model, messages, truncation, think: think ? think === "true" : undefined };
  for (const [name, text] of Object.entries(numbers)) if (text) request[name] = Number(text);
  return request;
}

/** A text, or parts if there are pictures, which come before the words about them. */
function contentOf(messages) {
  if (!picturesIn(messages).length) return messages.map((each) => each.content).join("\n\n");
  return messages.flatMap(({ content, pictures = [] }) => [
    ...pictures.map(({ url }) => ({ type: "image_url", image_url: { url } })),
    ...(content.trim() ? [{ type: "text", text: content }] : []),
  ]);
}

export function markdownOf(chat) {
  const sections = chat.settings.system?.trim() ? [`## System\n\n${chat.settings.system}`] : [];
  for (const { role, model, reasoning, content, pictures = [] } of threadOf(chat)) {
    const quoted = reasoning?.trim().replace(/^/gm, "> ");
    const images = pictures.map(({ url }) => `![A picture](${url})`);
    const parts = [reasoning && quoted, ...images, content].filter(Boolean);
    if (parts.length) sections.push(`## ${role === "user" ? "You" : model}`, ...parts);
  }
  return `${[`# ${chat.title}`, ...sections].join("\n\n")}\n`;
}
