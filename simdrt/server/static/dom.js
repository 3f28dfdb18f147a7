// Elements are built from nodes and texts. Nothing on this page parses HTML.

export const byId = (id) => document.getElementById(id);

/** `onclick` and its like take functions. Null, undefined and false leave a thing out. */
export function el(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (isLeftOut(value)) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") element.style.cssText = value; // the policy forbids the attribute
    else element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (!isLeftOut(child)) element.append(child);
  return element;
}

const isLeftOut = (value) => value === undefined || value === null || value === false;

export const button = (label, onclick, attributes) =>
  el("button", { type: "button", onclick, ...attributes }, label);

export const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

/** Enter in a text box. With Shift, or on a touch screen without Ctrl or Cmd, it is a new line. */
export function onEnter(box, act) {
  box.addEventListener("keydown", (event) => {
    const isComposing = event.isComposing || event.keyCode === 229; // Safari tells by the second
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    if (!hasKeyboard() && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    act();
  });
}

export function copyButton(textToCopy) {
  const copy = button("Copy", async () => {
    copy.textContent = (await copied(textToCopy())) ? "Copied" : "Not allowed";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  });
  return copy;
}

async function copied(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP from another machine, only the older way exists.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const isCopied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return isCopied;
  }
}

/** Shows a dialog, and resolves to whether its button of the value "yes" closed it. */
export function confirmed(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}
