// The shell: the two tabs, and a notice if the server names no model.

import * as chat from "./chat.js";
import { button, byId, el } from "./dom.js";
import * as models from "./models.js";

const tabs = [...document.querySelectorAll("#top [role=tab]")];
let inside = null; // the promise that its tab is mounted

function report(message, tryAgain) {
  const notice = el("p", { class: "notice" }, message, button("Try again", tryAgain));
  byId("server-notice").replaceChildren(notice);
}

async function listModels() {
  await models.refresh().catch((error) => report(error.message, listModels));
}

async function mountInside() {
  await listed;
  const module = await import("./inside.js").catch(() => null);
  if (module) module.mount(byId("inside"), models.select);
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
chat.mount(listed);
