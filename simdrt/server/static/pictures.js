// Pictures, from a user's files to a question. Each is { name, url }, and its URL holds its bytes.

import { button, el } from "./dom.js";

export const MAX_PICTURES = 32; // the server's limit for a chat
const LONGEST_EDGE = 2048; // pixels; models scale a picture to about this, or less
const MAX_KEPT_BYTES = 2 ** 20; // so that a request has room for two dozen
const MAX_FILE_BYTES = 64 * 2 ** 20; // a video is not read only to be refused
const QUALITY = 0.9; // of a JPEG, at which small print stays sharp
const JPEG_OR_PNG = /^data:[^,]*,(\/9j\/|iVBORw0KGgo)/; // by its first bytes, since names can lie

export const pictureView = ({ name, url }) => el("img", { src: url, alt: name, title: name });

const loaded = (target) =>
  new Promise((resolve, reject) => {
    target.onload = () => resolve(target);
    target.onerror = reject;
  });

/** A small JPEG or PNG stays as it is. Whatever else the browser can show becomes a JPEG. */
async function pictureIn(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  const { result: url } = await loaded(reader);
  const image = await loaded(el("img", { src: url })); // which is upright, as is its size
  const scale = Math.min(1, LONGEST_EDGE / Math.max(image.width, image.height));
  const isKept = scale === 1 && file.size <= MAX_KEPT_BYTES && JPEG_OR_PNG.test(url);
  return { name: file.name || "Picture", url: isKept ? url : asJpeg(image, scale) };
}

function asJpeg(image, scale) {
  const [width, height] = [image.width, image.height].map((n) => Math.round(n * scale) || 1);
  const context = el("canvas", { width, height }).getContext("2d");
  context.fillStyle = "white"; // or what is transparent would be black
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(image, 0, 0, width, height);
  return context.canvas.toDataURL("image/jpeg", QUALITY);
}

/**
 * The pictures of a question that is being written in `box`. It takes those that are chosen with
 * its `attach` button, pasted in the box, or given to `ondrop`, and then calls `onChange`.
 */
export function pictureTray(box, pictures, onChange = () => {}) {
  const list = el("ul", { class: "tray", "aria-label": "Pictures to send" });
  const notice = el("div", { class: "notice", role: "alert" });
  const input = el("input", { type: "file", accept: "image/*", multiple: true, hidden: true });
  const attach = button("Picture", () => input.click(), { "aria-label": "Attach pictures" });
  let reading = null; // the promise that all files so far have been read

  function set(latest, troubles = []) {
    pictures = latest;
    list.replaceChildren(...pictures.map(thumbnail));
    notice.textContent = troubles.join(" ");
  }

  function thumbnail(picture) {
    const remove = () => {
      set(pictures.filter((each) => each !== picture));
      attach.focus();
      onChange();
    };
    const label = { "aria-label": `Remove ${picture.name}` };
    return el("li", {}, pictureView(picture), button("×", remove, label));
  }

  /** Resolves to whether it took them all. */
  async function read(files) {
    const troubles = [];
    for (const file of files) {
      if (pictures.length === MAX_PICTURES) {
        troubles.push(`A chat may have up to ${MAX_PICTURES} pictures, so the rest are left out.`);
        break;
      }
      list.append(el("li", { class: "muted" }, "Reading…"));
      const isTooLarge = file.size > MAX_FILE_BYTES;
      const picture = isTooLarge ? null : await pictureIn(file).catch(() => null);
      if (isTooLarge) troubles.push(`${file.name} is over ${MAX_FILE_BYTES / 2 ** 20} MiB.`);
      else if (!picture) troubles.push(`${file.name} is not a picture that this browser can read.`);
      set(picture ? [...pictures, picture] : pictures);
    }
    notice.textContent = troubles.join(" ");
    onChange();
    return !troubles.length;
  }

  function add([...files]) {
    const mine = (reading = Promise.resolve(reading).then(() => read(files)));
    mine.finally(() => reading === mine && (reading = null));
  }

  function take(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    event.stopPropagation();
    add(files);
  }

  input.onchange = () => {
    add(input.files);
    input.value = ""; // or the same file could not be chosen again
  };
  box.onpaste = (event) => {
    // A spreadsheet or a word processor offers a picture of the text that was copied.
    const isText = ["text/plain", "text/html"].every((t) => event.clipboardData.types.includes(t));
    if (!isText) take(event, event.clipboardData);
  };
  set(pictures);
  return {
    element: el("div", {}, notice, list, input),
    attach,
    ondrop: (event) => take(event, event.dataTransfer),
    pictures: () => pictures,
    clear: () => set([]),
    /** Waits for the files that are being read. If one is refused, the user should see that. */
    isReady: async () => (await reading) ?? true,
  };
}
