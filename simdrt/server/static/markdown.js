// Markdown, read into a tree whose nodes are texts and { tag, children, attributes }.
//
// The text is a model's, so it may be anything. Only this file names tags and attributes, and the
// time is linear: nesting is bounded, and no pattern can match a stretch of text in two ways.

const MAX_DEPTH = 12; // of quotes and lists, each level of which reads its lines again
const MAX_OPEN = 24; // marks that await their match, among which each closing mark searches
const MAX_COLUMNS = 64; // a browser lays out rows times columns, however few cells are written

export const parse = (text) => blocks(text.split(/\r?\n/), 0);

const node = (tag, children = [], attributes = {}) => ({ tag, children, attributes });

// Blocks. A reader gives the block that starts at a line and the line after it, or nothing.

const FENCE = /^ {0,3}(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})(?:[ \t]|$)/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:([-+*])|(\d{1,9})([.)]))(?: {1,4}(?! )|[ \t]|$)/;
const UNDERLINE = /^(?:={3,}|-{3,})$/; // fewer would flash a heading while a list streams in

const isBlank = (line) => !line.trim();
const isRule = (line) => /^(?:---+|\*\*\*+|___+)$/.test(line.replaceAll(" ", ""));
const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const spaced = (line) => line.replace(/^\t+/, (tabs) => "    ".repeat(tabs.length));
const startsBlock = (line) =>
  isBlank(line) || isRule(line) || [FENCE, HEADING, QUOTE].some((start) => start.test(line));

function blocks(lines, depth) {
  const containers = depth < MAX_DEPTH ? [quote, list] : [];
  const readers = [indentedCode, fencedCode, heading, rule, ...containers, table, paragraph];
  const found = [];
  for (let at = 0; at < lines.length; ) {
    let read = isBlank(lines[at]) && [null, at + 1];
    for (const reader of readers) read ||= reader(lines, at, depth);
    if (read[0]) found.push(read[0]);
    at = read[1];
  }
  return found;
}

/** The first line from `at` on that fails the test. */
function endOf(lines, at, test) {
  while (at < lines.length && test(lines[at], at)) at++;
  return at;
}

const code = (text, language) => node("pre", [node("code", [text])], { "data-language": language });

function indentedCode(lines, at) {
  const end = endOf(lines, at, (line) => isBlank(line) || indentOf(spaced(line)) >= 4);
  const inner = lines.slice(at, end).map((line) => dedent(spaced(line), 4));
  return end > at && [code(inner.join("\n").trimEnd(), ""), end];
}

const closes = (fence, line) =>
  indentOf(line) < 4 && line.trim().startsWith(fence) && /^(?:`+|~+)$/.test(line.trim());

function fencedCode(lines, at) {
  const [opening, fence] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const end = endOf(lines, at + 1, (line) => !closes(fence, line));
  const inner = lines.slice(at + 1, end).map((line) => dedent(line, indentOf(opening)));
  const [language] = lines[at].slice(opening.length).trim().split(/\s/, 1);
  return [code(inner.join("\n"), language), end + 1];
}

function heading(lines, at) {
  const [opening, marks] = HEADING.exec(lines[at]) ?? [];
  if (!marks) return;
  const text = lines[at].slice(opening.length).trim().replace(/ #+$/, "");
  return [node(`h${marks.length}`, inline(text)), at + 1];
}

const rule = (lines, at) => isRule(lines[at]) && [node("hr"), at + 1];

/** A paragraph may go on without the mark or the indent of the quote or item that it is in. */
const isLazy = (line, above) => !startsBlock(above) && !startsBlock(line) && !ITEM.test(line);

function quote(lines, at, depth) {
  if (!QUOTE.test(lines[at])) return;
  const unquoted = (line) => line.replace(QUOTE, "");
  const isInside = (line, i) => QUOTE.test(line) || isLazy(line, unquoted(lines[i - 1]));
  const end = endOf(lines, at + 1, isInside);
  return [node("blockquote", blocks(lines.slice(at, end).map(unquoted), depth + 1)), end];
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return;
  const items = [];
  for (let mark = first; mark && mark[2] === first[2] && mark[4] === first[4]; ) {
    const inner = linesOfItem(lines, at, mark);
    items.push(node("li", blocks(inner, depth + 1)));
    at += inner.length;
    mark = at < lines.length && !isRule(lines[at]) && ITEM.exec(lines[at]);
  }
  return [first[2] ? node("ul", items) : node("ol", items, { start: Number(first[3]) }), at];
}

/** More lenient than CommonMark, as models indent by two under "1." and not at all in a fence. */
function linesOfItem(lines, at, [opening, indent]) {
  const inner = [lines[at].slice(opening.length)];
  let fence = FENCE.exec(inner[0])?.[1];
  while (++at < lines.length) {
    const line = fence ? lines[at] : spaced(lines[at]);
    const isIndented = indentOf(line) >= indent.length + 2;
    if (!(fence || isIndented || isBlank(line) || isLazy(line, inner.at(-1)))) break;
    inner.push(dedent(line, opening.length));
    if (!fence) fence = FENCE.exec(inner.at(-1))?.[1];
    else if (closes(fence, inner.at(-1))) fence = null;
  }
  return inner;
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** Each column's alignment, if a table starts here. */
function columnsAt(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return;
  const rules = cellsOf(lines[at + 1]);
  if (rules.length > MAX_COLUMNS || rules.length !== cellsOf(lines[at]).length) return;
  if (!rules.every((each) => /^:?-+:?$/.test(each))) return;
  return rules.map((each) => (!each.endsWith(":") ? "left" : each[0] === ":" ? "center" : "right"));
}

function table(lines, at) {
  const columns = columnsAt(lines, at);
  if (!columns) return;
  const row = (tag, line) => {
    const cells = cellsOf(line).slice(0, columns.length);
    return node("tr", cells.map((cell, i) => node(tag, inline(cell), { class: columns[i] })));
  };
  const end = endOf(lines, at + 2, (line) => line.includes("|") && !startsBlock(line));
  const body = lines.slice(at + 2, end).map((line) => row("td", line));
  return [node("table", [node("thead", [row("th", lines[at])]), node("tbody", body)]), end];
}

function paragraph(lines, at) {
  const goesOn = (line, i) =>
    !(startsBlock(line) || ITEM.test(line) || UNDERLINE.test(line) || columnsAt(lines, i));
  const end = endOf(lines, at + 1, goesOn);
  // Lines keep their indents, since small models write code with no fence.
  const children = inline(lines.slice(at, end).map((line) => line.trimEnd()).join("\n").trim());
  if (!UNDERLINE.test(lines[end] ?? "")) return [node("p", children), end];
  return [node(lines[end][0] === "=" ? "h1" : "h2", children), end + 1];
}

// Within a block. A mark is text until its match is found, which wraps all that came between.

const MARK = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<br ?\/?>|<?\bhttps?:\/\//g;
const TARGET = /\(((?:[^\s()]|\([^\s()]*\)){0,2000})(?: "[^"]*")?\)/y;
const ADDRESS = /(?:[^\s<>()[\]`"*]|\([^\s<>()]*\)){0,2000}(?<![.,:;!?'_~])/y;
const MAX_RUN = 6; // a longer row of stars or underscores is a drawing

function matchAt(pattern, text, at) {
  pattern.lastIndex = at;
  return pattern.exec(text);
}

function inline(text) {
  const [out, open, closingTicks] = [[], [], ticksIn(text)];
  let at = 0;
  for (let found; (found = matchAt(MARK, text, at)); ) {
    const [mark] = found;
    out.push(text.slice(at, found.index));
    at = found.index + mark.length;
    if (mark[0] === "\\") {
      out.push("()[]".includes(mark[1]) ? mark : mark[1]); // those four enclose LaTeX
    } else if (mark[0] === "`" && closingTicks.has(found.index)) {
      const end = closingTicks.get(found.index);
      out.push(node("code", [unpadded(text.slice(at, end).replaceAll("\n", " "))]));
      at = end + mark.length;
    } else if ("*_~".includes(mark[0])) {
      emphasize(out, open, mark, text[found.index - 1], text[at]);
    } else if (mark.endsWith("[")) {
      if (open.length < MAX_OPEN) open.push({ mark, index: out.length });
      out.push(mark);
    } else if (mark === "]") {
      at += closeBracket(out, open, matchAt(TARGET, text, at));
    } else if (mark.startsWith("<br")) {
      out.push("\n"); // the only way to break a line in a table's cell
    } else if (mark.endsWith("//") && !open.some(isBracket)) {
      const [rest] = matchAt(ADDRESS, text, at);
      const address = mark.replace("<", "") + rest;
      const isEnclosed = mark[0] === "<" && text[at + rest.length] === ">";
      out.push(mark[0] === "<" && !isEnclosed ? "<" : "", link(address, [address]) ?? address);
      at += rest.length + isEnclosed;
    } else {
      out.push(mark);
    }
  }
  out.push(text.slice(at));
  return joined(out);
}

/** For each run of backticks, where the next run of its length starts. */
function ticksIn(text) {
  const [next, lastOfLength] = [new Map(), new Map()];
  for (const { 0: run, index } of text.matchAll(/`+/g)) {
    if (lastOfLength.has(run.length)) next.set(lastOfLength.get(run.length), index);
    lastOfLength.set(run.length, index);
  }
  return next;
}

const unpadded = (text) =>
  text[0] === " " && text.at(-1) === " " && text.trim() ? text.slice(1, -1) : text;

function joined(nodes) {
  const out = [];
  for (const each of nodes) {
    if (typeof each === "string" && typeof out.at(-1) === "string") out.push(out.pop() + each);
    else if (each) out.push(each);
  }
  return out;
}

const isSpace = (character) => /\s/.test(character);
const isSign = (character) => /[\p{P}\p{S}]/u.test(character);
const isBeside = (character) => isSpace(character) || isSign(character);
const leansOn = (inner, outer) => !isSpace(inner) && (!isSign(inner) || isBeside(outer));

/** By CommonMark's rules of flanking runs, which leave `2 * 3` and `snake_case` alone. */
function emphasize(out, open, mark, before = " ", after = " ") {
  const [sign] = mark;
  const isMark = sign === "~" ? mark.length === 2 : mark.length <= MAX_RUN;
  const opens = isMark && leansOn(after, before) && (sign !== "_" || isBeside(before));
  const closes = isMark && leansOn(before, after) && (sign !== "_" || isBeside(after));
  const isMatch = (other) => {
    const isThirds = (other.mark.length + mark.length) % 3 === 0 && mark.length % 3 !== 0;
    return other.mark[0] === sign && !(isThirds && (opens || other.closes)); // as in *a**b**c*
  };
  let rest = mark;
  for (let place; closes && rest && (place = open.findLastIndex(isMatch)) >= 0; ) {
    const { index } = open[place];
    const width = Math.min(2, rest.length, out[index].length);
    const tag = sign === "~" ? "s" : width === 2 ? "strong" : "em";
    out.push(node(tag, joined(out.splice(index + 1))));
    [out[index], rest] = [out[index].slice(width), rest.slice(width)];
    open.length = out[index] ? place + 1 : place;
  }
  if (opens && rest && open.length < MAX_OPEN) open.push({ mark, closes, index: out.length });
  out.push(rest);
}

const isBracket = ({ mark }) => mark.endsWith("[");

/** Gives how many characters after the bracket it took. A picture stays as it was written. */
function closeBracket(out, open, target) {
  const place = open.findLastIndex(isBracket);
  const [opener] = place < 0 ? [] : open.splice(place, 1);
  const anchor = opener?.mark === "[" && target && link(target[1], []);
  if (anchor) {
    anchor.children = joined(out.splice(opener.index).slice(1));
    open.splice(0, Infinity, ...open.slice(0, place).filter((each) => !isBracket(each)));
  }
  const taken = (opener && target?.[0]) ?? "";
  out.push(anchor || `]${taken}`);
  return taken.length;
}

function link(address, children) {
  if (!/^https?:\/\/[^/]/i.test(address)) return;
  try {
    const { href } = new URL(address); // as the title, it shows where the link's words lead
    return node("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  } catch {
    return;
  }
}
