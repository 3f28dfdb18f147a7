// The models that can chat, and the choice among them, which both tabs share.

import { get } from "./api.js";
import { byId } from "./dom.js";

export const select = byId("model");
let cards = [];

export const cardOf = (id) => cards.find((card) => card.id === id);

const nameIn = (id) => id.slice(id.indexOf("/") + 1);

/** Without its owner, which is all that a phone would have room for, unless two would be alike. */
const labelOf = (id) =>
  cards.filter((card) => nameIn(card.id) === nameIn(id)).length > 1 ? id : nameIn(id);

/** Asks the server again, since models load and leave, and it may restart with others. */
export async function refresh() {
  const { data } = await (await get("v1/models")).json();
  const [known, chosen] = [cards, select.value];
  cards = data.filter((card) => (card.task ?? "generate") === "generate");
  if (!cards.length) throw new Error("This server has no model that can chat.");
  byId("server-notice").replaceChildren();
  if (cards.length === known.length && known.every(({ id }) => cardOf(id))) return;
  const options = cards.map(({ id }) => new Option(labelOf(id), id, false, id === chosen));
  select.replaceChildren(...options);
  if (select.value !== chosen) select.dispatchEvent(new Event("change"));
}

export function choose(id) {
  if (!cardOf(id) || id === select.value) return;
  select.value = id;
  select.dispatchEvent(new Event("change"));
}
