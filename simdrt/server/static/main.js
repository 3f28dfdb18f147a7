// The shell: the list of models, and the two tabs.

import { get } from "./api.js";
import * as chat from "./chat.js";
import { button, byId, el } from "./dom.js";

const modelSelect = byId("model");
const tabs = [...document.querySelectorAll("#top [role=tab]")];
let inside = null; // the promise that its tab is mounted

function report(message, tryAgain) {
  const notice = el("p", { class: "notice" }, message, button("Try again", tryAgain));
  byId("server-notice").replaceChildren(notice);
}

async function listModels() {
  byId("server-notice").replaceChildren();
  try {
    const { data } = await (await get("v1/models")).json();
    const cards = data.filter((card) => (card.task ?? "generate") === "generate");
    if (!cards.length) throw new Error("This server has no model that can chat.");
    modelSelect.replaceChildren(...cards.map(({ id }) => new Option(id, id)));
    chat.setModels(cards);
  } catch (error) {
    report(error.message, listModels);
  }
}

async function mountInside() {
  await listed;
  const module = await import("./inside.js").catch(() => null);
  if (module) module.mount(byId("inside"), modelSelect);
  else report("The server does not answer, so this tab cannot load.", () => location.reload());
}

function show(chosen) {
  for (const tab of tabs) {
    tab.ariaSelected = tab === chosen;
    tab.tabIndex = tab === chosen ? 0 : -1;
    byId(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
  }
  if (chosen.id === "inside-tab") inside ??= mountInside();
}

for (const [index, tab] of tabs.entries()) {
  tab.onclick = () => show(tab);
  tab.onkeydown = ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (!step) return;
    const next = tabs.at((index + step) % tabs.length);
    show(next);
    next.focus();
  };
}

const listed = listModels();
show(tabs[0]);
chat.mount();
