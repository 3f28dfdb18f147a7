// The Inside tab. It only draws: every figure is measured by `simdrt.lab.live`, or comes with an answer.

import { post } from "./api.js";
import { button, el } from "./dom.js";

const FUSIONS = {
  qkv: "Q, K and V in one matmul",
  gate_up: "gate and up in one matmul",
  shared_input: "other matmuls of one input in one",
  swiglu: "the activation in its matmul",
  gelu: "the activation in its matmul",
  residual: "the residual sum in its matmul",
  epilogue: "elementwise work in its matmul",
  bias: "a bias in its matmul",
  norm: "a norm in the next matmul",
  post_norm: "a LayerNorm in the next matmul",
  rope: "RoPE and the cache write in attention",
};

const BUSY = "Other programs were using the cores, which stretches steps and slows the plain read too.";

const CITY = { city: { type: "string" }, country: { type: "string" }, population: { type: "integer" } };
const EXAMPLES = {
  "A question": { prompt: "Why is the sky blue? Answer in two sentences." },
  "A text to repeat": {
    prompt: 'Repeat this sentence exactly: "Seven green lanterns hung above the ferry as it crossed the frozen lake."',
  },
  "A form to fill": {
    prompt: "Describe the capital of France in JSON.",
    schema: { type: "object", properties: CITY, required: Object.keys(CITY) },
  },
};
const ANSWER_TOKENS = 200;

const ORIGINS = {
  chosen: "Chosen from the model's logits.",
  drafted: "Drafted: it was guessed ahead, and the model then chose the same, which saved a pass.",
  forced: "Forced: the schema left no choice, whatever the model thought of it.",
};
const BLANKS = { " ": "␣", "\n": "↵", "\t": "⇥" };
const SHADES = [
  [0.9, "over 90%"],
  [0.5, "50–90%"],
  [0.1, "10–50%"],
  [-1, "under 10%"],
];

export function mount(section, modelSelect) {
  let model = "";
  const [timeline, race, answer] = ["timeline", "race", "answer"].map((name) => new Panel(name));
  const switches = new Switches(measure);
  const raceButton = button("Race", runRace, { class: "primary", id: "run-race", disabled: true });
  const rivals = el("span", { class: "muted" });
  let part = null; // of the model: once it is chosen, it stays in view

  function measure() {
    describeRace();
    const waiting = "Timing a few tokens. A new setting compiles first.";
    timeline.run(waiting, { model, no_fuse: switches.off }, (result) => {
      switches.fill(result);
      describeRace();
      return drawTimeline(result, part, (chosen) => (part = chosen));
    });
  }

  function describeRace() {
    raceButton.disabled = !switches.names.length;
    rivals.textContent = `The model as it is served, against the same with ${switches.rival.words} off.`;
  }

  function runRace() {
    const { no_fuse, words } = switches.rival;
    race.run("Racing, for a few seconds.", { model, no_fuse }, (result) => drawRace(result, words));
  }

  /** A hidden tab must not load a model, or take its time. */
  function follow() {
    if (section.hidden || modelSelect.value === model) return;
    [model, part] = [modelSelect.value, null];
    for (const each of [timeline, race, answer, switches]) each.clear();
    measure();
  }

  const again = button("Measure again", measure);
  const ask = (fields) => answer.run("Writing the answer.", { model, ...fields }, drawAnswer);
  section.append(
    el("div", { class: "board" },
      switches.element,
      timeline.under("Where one token's time goes", again),
      race.under("What fusion saves", el("div", { class: "row" }, rivals, raceButton)),
      answer.under("How an answer came about", null, questionForm(ask)),
    ),
  );
  modelSelect.addEventListener("change", follow);
  new MutationObserver(follow).observe(section, { attributeFilter: ["hidden"] });
  follow();
}

/** Shows what one route last gave. A new request ends the one before. */
class Panel {
  #request = null;
  #status = el("p", { class: "status muted", role: "status" });
  #result = el("div", { class: "result" });

  constructor(name) {
    this.name = name;
  }

  under(title, action, form) {
    const heading = el("h2", { id: `${this.name}-title` }, title);
    const attributes = { id: this.name, "aria-labelledby": heading.id };
    return el("section", attributes, el("header", null, heading, action), form, this.#status, this.#result);
  }

  async run(waiting, body, draw) {
    this.#request?.abort();
    const { signal } = (this.#request = new AbortController());
    this.#say(waiting);
    try {
      const result = await (await post(`inside/${this.name}`, body, signal)).json();
      if (!signal.aborted) this.#show(draw(result));
    } catch (error) {
      if (!signal.aborted) this.#show([el("p", { class: "notice", role: "alert" }, error.message)]);
    }
  }

  clear() {
    this.#request?.abort();
    this.#show([]);
  }

  #show(children) {
    this.#result.replaceChildren(el("div", null, children));
    this.#say("");
  }

  #say(waiting) {
    this.#status.textContent = waiting;
    this.#result.ariaBusy = Boolean(waiting);
  }
}

class Switches {
  #list = el("div", { class: "switches" });
  #note = el("p", { class: "muted" });

  constructor(onchange) {
    const scope = el("p", { class: "muted" }, "Each merges steps. A switch changes only what is measured here.");
    const attributes = { id: "fusions", role: "group", "aria-labelledby": "fusions-title", onchange };
    this.element = el("div", attributes, el("h2", { id: "fusions-title" }, "Fusions"), scope, this.#list, this.#note);
  }

  get names() {
    return [...this.#list.querySelectorAll("input")].map((input) => input.name);
  }

  get off() {
    return [...this.#list.querySelectorAll("input:not(:checked)")].map((input) => input.name);
  }

  /** What a race turns off. */
  get rival() {
    const { names, off } = this;
    const isSome = off.length > 0 && off.length < names.length;
    return isSome ? { no_fuse: off, words: listed(off) } : { no_fuse: names, words: "every fusion" };
  }

  /** Once for a model, or the switch in use would lose the focus. */
  fill({ steps_saved, always_off }) {
    if (this.names.length) return;
    const labels = Object.entries(steps_saved).map(([name, nSaved]) =>
      el("label", null,
        el("input", { type: "checkbox", role: "switch", name, checked: true }),
        el("code", null, name),
        el("span", { class: "saved" }, nSaved > 0 && `saves ${counted(nSaved, "step")}`),
        el("span", { class: "about" }, Object.hasOwn(FUSIONS, name) ? FUSIONS[name] : "a plug-in's"),
      ),
    );
    this.#list.replaceChildren(...labels);
    const lacking = always_off.length ? ` The server was started without ${listed(always_off)}.` : "";
    this.#note.textContent = `Noise can move a timeline more than a fusion does. To compare times, run the race.${lacking}`;
  }

  clear() {
    this.#list.replaceChildren();
    this.#note.textContent = "";
  }
}

// The timeline

function drawTimeline(timeline, wantedPart, onchoose) {
  const { samples_us, read_gbps } = timeline;
  const steps = timeline.steps.map((step) => ({ ...step, read: step.n_bytes / read_gbps / 1e3 }));
  const parts = partsOf(steps);
  const [length, limit] = [steps.at(-1).stop, sum(steps, "read")];

  const whole = chart(steps, parts, (part) => part.name.replace(/^layer /, ""));
  const select = el("select", { onchange: () => choose(select.selectedIndex) }, parts.map(({ name }) => new Option(name)));
  const close = el("div", { id: "close-up" });
  const cells = [...whole.querySelectorAll(".cell")];
  function zoom(index) {
    select.selectedIndex = index;
    cells.forEach((cell, at) => cell.classList.toggle("chosen", at === index));
    const { steps } = parts[index];
    close.replaceChildren(chart(steps, steps, (step) => step.name), stepTable(steps));
  }
  function choose(index) {
    onchoose(parts[index].name);
    zoom(index);
  }
  cells.forEach((cell, index) => (cell.onclick = () => choose(index)));
  const typical = parts.toSorted((a, b) => lengthOf(a) - lengthOf(b))[parts.length >> 1];
  zoom(parts.indexOf(parts.find(({ name }) => name === wantedPart) ?? typical));

  const range = `${time(Math.min(...samples_us))} to ${time(Math.max(...samples_us))}`;
  const keys = { matmul: "matmul", attention: "attention", other: "other work", waiting: "waiting", read: "plain read" };
  return [
    el("dl", { class: "figures" },
      figure("One token", time(length), `the median of ${samples_us.length}, from ${range}`),
      figure("Memory limit", time(limit), `a plain read of ${size(sum(steps, "n_bytes"))}, at ${digits(read_gbps)} GB/s`),
      figure("Speed", percent(limit / length), "of the memory limit"),
      figure("Steps", steps.length, `on ${counted(timeline.n_threads, "thread")}`, "n-steps"),
    ),
    timeline.is_busy && el("p", { class: "warning" }, BUSY),
    el("div", { class: "row" },
      el("h3", null, "The whole token, layer by layer"),
      legend(Object.entries(keys).map(([name, text]) => [el("i", { class: `swatch ${name}` }), text])),
    ),
    el("div", { id: "whole" }, whole),
    el("h3", null, el("label", null, "The steps of ", select)),
    close,
    el("p", { class: "muted" },
      "A token must read every weight that it uses, so memory sets its limit. The grey lane is each step's bytes at " +
        "the best speed of a loop that only reads, end to end. A step can pass 100% by noise, or if its bytes were in a cache. " +
        `This is one pass at position ${timeline.position}, with no sampling or drafts, on ${timeline.cpu}.`,
    ),
  ];
}

/** Runs of steps in one part of the model. */
function partsOf(steps) {
  const parts = [];
  for (const step of steps) {
    if (parts.at(-1)?.name !== step.part) parts.push({ name: step.part, start: step.start, steps: [] });
    parts.at(-1).steps.push(step);
    parts.at(-1).stop = step.stop;
  }
  return parts;
}

const lengthOf = ({ start, stop }) => stop - start;
const colourOf = ({ kind }) => (kind === "matmul" || kind === "attention" ? kind : "other");

/** A lane for each thread and one for the plain read, under a row of named spans. */
function chart(steps, spans, labelOf) {
  const origin = steps[0].start;
  const [length, limit] = [steps.at(-1).stop - origin, sum(steps, "read")];
  const width = Math.max(length, limit);
  const cells = spans.map((span) => {
    const style = `left: ${share(span.start - origin, width)}; width: ${share(lengthOf(span), width)}`;
    const title = `${span.name}: ${time(lengthOf(span))}`;
    return el("div", { class: "cell", style, title }, el("span", null, labelOf(span)));
  });
  const threads = steps[0].threads.map((_, thread) => {
    const bars = steps.map((step) => [colourOf(step), step.threads[thread]]);
    return [`thread ${thread}`, lane(bars, origin, width, length)];
  });
  let end = origin;
  const reads = lane(steps.map(({ read }) => ["read", [end, (end += read)]]), origin, width, 0);
  const label = `${counted(steps.length, "step")} in ${time(length)}. A plain read would take ${time(limit)}.`;
  const attributes = { class: "chart", role: "img", "aria-label": label, style: `--n-threads: ${threads.length}` };
  return el("div", attributes,
    el("span"), el("div", { class: "cells" }, cells),
    threads.map(([name, bars]) => [el("span", { class: "thread" }, name), bars]),
    el("span", null, "plain read"), reads,
    el("span"), axis(0, width, time),
  );
}

/** A path for each colour, since a token has thousands of bars. Neighbours differ in shade. */
function lane(bars, origin, width, trackLength) {
  const bar = (start, stop) => `M${(1000 * start) / width} 0H${(1000 * stop) / width}V1H${(1000 * start) / width}z`;
  const paths = new Map([["waiting", bar(0, trackLength)]]);
  for (const [index, [colour, span]] of bars.entries()) {
    if (!span) continue;
    const name = index % 2 ? `${colour} odd` : colour;
    paths.set(name, (paths.get(name) ?? "") + bar(span[0] - origin, span[1] - origin));
  }
  const shapes = [...paths].map(([name, d]) => svg("path", { class: name, d }));
  return svg("svg", { class: "lane", viewBox: "0 0 1000 1", preserveAspectRatio: "none" }, shapes);
}

function stepTable(steps) {
  const waiting = (step) => {
    const working = step.threads.reduce((total, span) => total + (span ? span[1] - span[0] : 0), 0);
    return 1 - working / step.threads.length / lengthOf(step);
  };
  const columns = {
    Time: (step) => time(lengthOf(step)),
    "Plain read": (step) => time(step.read),
    "Of the limit": (step) => percent(step.read / lengthOf(step)),
    Bytes: (step) => size(step.n_bytes),
    "Threads' waiting": (step) => percent(waiting(step)),
  };
  const rows = steps.map((step) =>
    el("tr", null,
      el("th", { scope: "row" }, el("i", { class: `swatch ${colourOf(step)}` }), step.name),
      Object.values(columns).map((cell) => el("td", null, cell(step))),
    ),
  );
  const headings = ["Step", ...Object.keys(columns)].map((name) => el("th", { scope: "col" }, name));
  return el("table", null, el("thead", null, el("tr", null, headings)), el("tbody", null, rows));
}

// The race

function drawRace({ fused, unfused, gain, has_same_bits, is_busy }, switchedOff) {
  const ratios = unfused.samples_us.map((us, round) => us / fused.samples_us[round]);
  const runners = [["as served", fused], ["fusions off", unfused]];
  const width = Math.max(...runners.map(([, { samples_us }]) => quantile(samples_us, 0.5)));
  const bars = runners.map(([name, { samples_us, n_steps }]) => {
    const median = quantile(samples_us, 0.5);
    const style = `width: ${share(median, width)}`;
    return [el("span", null, name), el("div", { class: "runner", style }, `${time(median)}, ${n_steps} steps`)];
  });
  const interval = `${times(gain.ratio)}, with a 95% interval of ${times(gain.low)} to ${times(gain.high)}`;
  const off = `With ${switchedOff} off`;
  const [change, noise] = [Math.abs(gain.ratio - 1), (gain.high - gain.low) / 2].map((each) => percent(each, 1));
  let verdict = `${off}, a token takes ${change} ± ${noise} ${gain.ratio > 1 ? "more" : "less"} time.`;
  if (!gain.is_clear) verdict = `${off}, there is no measurable difference.`;
  if (is_busy) verdict = `${off}, there is no verdict: other programs were using the cores.`;
  return [
    el("p", { id: "verdict" }, verdict, " ", has_same_bits ? "The logits are the same, bit for bit." : "The logits differ."),
    el("div", { class: "chart" }, bars),
    el("div", { class: "chart", role: "img", "aria-label": `The median ratio is ${interval}.` },
      el("span", null, counted(ratios.length, "round")),
      scatter(ratios, gain),
    ),
    el("p", { class: "muted" },
      "The two take turns, so noise falls on both. A dot is one round: the time with fusions off, over the time as served. " +
        `Their median is ${interval}, which is the band. It need not be the ratio of the two bars. ` +
        "A verdict takes more than the band: three standard errors, and 1%. " +
        "Fusion saves steps and reads the same weights, so it saves least where a token is near the memory limit.",
    ),
  ];
}

/** A stall would squeeze the rest together, so the farthest dots are pinned to the edges. */
function scatter(ratios, gain) {
  const [least, most] = [Math.min(quantile(ratios, 0.05), gain.low, 1), Math.max(quantile(ratios, 0.95), gain.high, 1)];
  const margin = Math.max((most - least) / 4, 0.005);
  const [low, high] = [Math.max(least - margin, 0), most + margin];
  const at = (ratio) => `left: ${share(Math.min(Math.max(ratio, low), high) - low, high - low)}`;
  const dots = ratios.map((ratio, round) => {
    const style = `${at(ratio)}; top: ${share(round + 0.5, ratios.length)}`;
    return el("i", { class: ratio < low || ratio > high ? "dot beyond" : "dot", style });
  });
  return el("div", null,
    el("div", { class: "scatter" },
      el("div", { class: "band", style: `${at(gain.low)}; width: ${share(gain.high - gain.low, high - low)}` }),
      el("div", { class: "even", style: at(1) }, el("span", null, "equal")),
      el("div", { class: "median", style: at(gain.ratio) }),
      dots,
    ),
    axis(low, high, (ratio) => `${Number(ratio.toFixed(3))}×`),
  );
}

// The answer

function questionForm(ask) {
  const prompt = el("textarea", { rows: 3, required: true });
  const schema = el("textarea", { rows: 3, spellcheck: "false", oninput: () => schema.setCustomValidity("") });
  const temperature = el("input", { type: "number", min: 0, step: "any", value: 0.7, required: true });
  function fill(example) {
    prompt.value = example.prompt;
    schema.value = JSON.stringify(example.schema) ?? "";
    schema.setCustomValidity("");
  }
  function submit(event) {
    event.preventDefault();
    const fields = { messages: [{ role: "user", content: prompt.value }], max_tokens: ANSWER_TOKENS };
    try {
      if (schema.value.trim()) fields.response_format = { type: "json_schema", schema: JSON.parse(schema.value) };
    } catch (error) {
      schema.setCustomValidity(`This is not JSON: ${error.message}`);
      return schema.reportValidity();
    }
    ask({ ...fields, temperature: temperature.valueAsNumber });
  }
  const examples = Object.entries(EXAMPLES).map(([name, example]) =>
    button(name, () => (fill(example), form.requestSubmit())),
  );
  const form = el("form", { onsubmit: submit },
    el("label", null, "Question", prompt),
    el("label", null, "JSON schema, if the answer must fit one", schema),
    el("div", { class: "row" },
      el("div", { class: "examples" }, el("span", { class: "muted" }, "Try"), examples),
      el("div", { class: "examples" }, el("label", null, "Temperature", temperature), el("button", { class: "primary" }, "Ask")),
    ),
  );
  fill(Object.values(EXAMPLES)[0]);
  return form;
}

function drawAnswer({ tokens, finish_reason, n_drafted }) {
  if (!tokens.length) return [el("p", null, "The model ended its answer before the first token.")];
  const options = tokens.map(({ text, probability, origin }, index) => {
    const shade = SHADES.findIndex(([least]) => probability > least);
    const look = `token shade-${shade} ${origin}${text.startsWith("\n") ? " newline" : ""}`;
    return el("span", { class: look, id: `token-${index}`, role: "option", onclick: () => choose(index) }, text);
  });
  const details = el("div", { id: "token-details", "aria-live": "polite" });
  const attributes = { role: "listbox", "aria-label": "The answer's tokens", "aria-orientation": "horizontal" };
  const text = el("div", { id: "tokens", tabindex: 0, onkeydown: move, ...attributes }, options);
  let chosen = 0;
  function choose(index) {
    options[chosen].ariaSelected = false;
    options[(chosen = index)].ariaSelected = true;
    text.setAttribute("aria-activedescendant", options[index].id);
    details.replaceChildren(...describeToken(tokens[index]));
  }
  function move(event) {
    const last = tokens.length - 1;
    const index = { ArrowLeft: chosen - 1, ArrowRight: chosen + 1, Home: 0, End: last }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    choose(Math.min(Math.max(index, 0), last));
    options[chosen].scrollIntoView({ block: "nearest" });
  }
  choose(0);

  const count = (origin) => tokens.filter((token) => token.origin === origin).length;
  const guesses = n_drafted ? ` of ${counted(n_drafted, "guess", "guesses")}` : "";
  return [
    el("div", { class: "row" },
      legend([["Probability"], ...SHADES.map(([, name], shade) => [el("span", { class: `token shade-${shade}` }, name)])]),
      legend([
        [counted(tokens.length, "token"), finish_reason === "length" && ", cut short"],
        [el("span", { class: "token drafted" }, `${count("drafted")} drafted`), guesses],
        [el("span", { class: "token forced" }, `${count("forced")} forced`)],
      ]),
    ),
    el("div", { class: "answer" }, text, details),
    el("p", { class: "muted" },
      "Choose a token, or use the arrow keys. A probability is the model's own, before the temperature and the schema. " +
        "It tells how expected a token was, and not whether it is true. Drafts change the speed and never the answer.",
    ),
  ];
}

function describeToken(token) {
  const others = token.likeliest.some(({ id }) => id === token.id) ? [] : [token];
  const rows = [...token.likeliest, ...others].map(({ id, text, probability }) =>
    el("li", { "aria-current": id === token.id && "true", style: `--share: ${share(probability, 1)}` },
      el("code", null, text.replace(/[ \n\t]/g, (blank) => BLANKS[blank])),
      el("span", null, probability < 0.001 ? "<0.1%" : percent(probability, 1)),
    ),
  );
  return [el("h3", null, "The likeliest here"), el("ol", null, rows), el("p", { class: "muted" }, ORIGINS[token.origin])];
}

// Small parts

function svg(tag, attributes, children = []) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Up to five round numbers, which is what a phone has room for, and none that the edge would cut. */
function axis(low, high, spell) {
  const unit = 10 ** Math.floor(Math.log10((high - low) / 5));
  const step = unit * [1, 2, 5, 10].find((factor) => (high - low) / (unit * factor) <= 5);
  const ticks = [];
  for (let n = Math.ceil(low / step); n * step < low + 0.88 * (high - low); n++) {
    const style = `left: ${share(n * step - low, high - low)}`;
    ticks.push(el("span", { style }, n ? spell(n * step).replace(/\.0+ /, " ") : "0"));
  }
  return el("div", { class: "axis" }, ticks);
}

const figure = (name, value, note, id) =>
  el("div", null, el("dt", null, name), el("dd", { id }, `${value}`), el("dd", { class: "muted" }, note));
const legend = (items) => el("ul", { class: "legend" }, items.map((item) => el("li", null, item)));

const sum = (items, key) => items.reduce((total, item) => total + item[key], 0);

function quantile(values, share) {
  const [sorted, at] = [values.toSorted((a, b) => a - b), share * (values.length - 1)];
  return (sorted[Math.floor(at)] + sorted[Math.ceil(at)]) / 2;
}

const digits = (value) => value.toFixed(value < 9.995 ? 2 : value < 99.95 ? 1 : 0);
function inUnits(value, units) {
  const power = Math.min(Math.max(Math.floor(Math.log10(value) / 3), 0), units.length - 1);
  return `${digits(value / 1000 ** power)} ${units[power]}`;
}
const time = (us) => inUnits(us, ["µs", "ms", "s"]);
const size = (nBytes) => inUnits(nBytes / 1000, ["kB", "MB", "GB"]);
const times = (ratio) => `${ratio.toFixed(3)}×`;
const percent = (ratio, places = 0) => (Number.isFinite(ratio) ? `${(100 * ratio).toFixed(places)}%` : "–");
const share = (part, whole) => `${(100 * part) / whole}%`;
const counted = (count, one, many = `${one}s`) => `${count} ${count === 1 ? one : many}`;
const listed = (names) => new Intl.ListFormat("en-GB").format(names);
