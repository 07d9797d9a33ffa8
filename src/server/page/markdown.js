// The Markdown that models write, as nodes. HTML stays text, and an image becomes a link, since loading it would tell
// its host what the model put in the address.

import { button, element } from "./dom.js";

const MAX_DEPTH = 8;
const FENCE = /^(\s*)(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^[ |:]*-[ |:-]*$/;
const SPAN =
  /(`+)(.{1,500}?)\1|\\([\\`*_[\]#|~])|\*\*(\S.{0,500}?)\*\*|~~(\S.{0,500}?)~~|(?<![\w*])([*_])(?!\s)([^*_\n]{1,500})\6(?!\w)|!?\[([^\]\n]{1,200})\]\((https?:\/\/[^\s)]{1,2000})\)/g;

function inline(text, depth = 0) {
  const nodes = [];
  let done = 0;
  for (const match of depth < MAX_DEPTH ? text.matchAll(SPAN) : []) {
    const [whole, , code, escaped, strong, struck, , stressed, label, href] = match;
    nodes.push(text.slice(done, match.index));
    done = match.index + whole.length;
    if (escaped) nodes.push(escaped);
    else if (code) nodes.push(element("code", {}, code));
    else if (href) nodes.push(element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, label));
    else nodes.push(element(strong ? "strong" : struck ? "del" : "em", {}, inline(strong ?? struck ?? stressed, depth + 1)));
  }
  return [...nodes, text.slice(done)];
}

function blocks(lines, depth) {
  const nodes = [];
  let at = 0;
  const takeWhile = (holds) => {
    const start = at;
    while (at < lines.length && holds(lines[at])) at += 1;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && lines[at + 1]?.includes("|") && TABLE_RULE.test(lines[at + 1]);
  const outdent = (line, width) => line.slice(Math.min(width, line.length - line.trimStart().length));

  function code([, indent, fence]) {
    at += 1;
    const closes = (line) => line.trim().startsWith(fence) && !line.trim().replaceAll(fence[0], "");
    const text = takeWhile((line) => !closes(line)).map((line) => outdent(line, indent.length)).join("\n");
    at += 1;
    const copy = navigator.clipboard && button("Copy", () => navigator.clipboard.writeText(text));
    return element("pre", {}, copy, element("code", {}, text));
  }

  function list([, first]) {
    const [start, items] = [parseInt(first), []];
    for (let item; (item = lines[at]?.match(ITEM)) && isNaN(parseInt(item[1])) === isNaN(start); ) {
      const own = lines[at++].slice(item[0].length);
      const more = takeWhile((line) => !line.trim() || /^\s\s/.test(line)).map((line) => outdent(line, item[0].length));
      items.push(element("li", {}, blocks([own, ...more], depth + 1)));
    }
    return isNaN(start) ? element("ul", {}, items) : element("ol", { start }, items);
  }

  function table() {
    const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    const row = (tag, line) => element("tr", {}, cells(line).map((cell) => element(tag, {}, inline(cell.trim()))));
    const [head, , ...body] = takeWhile((line) => line.includes("|"));
    return element("table", {}, row("th", head), body.map((line) => row("td", line)));
  }

  function paragraph() {
    const goesOn = (line) => line.trim() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));
    return element("p", {}, inline([lines[at++], ...takeWhile((line) => goesOn(line) && !startsTable())].join("\n")));
  }

  while (takeWhile((line) => !line.trim()) && at < lines.length) {
    const line = lines[at];
    const [fence, heading, item] = [FENCE, HEADING, ITEM].map((start) => line.match(start));
    if (fence) nodes.push(code(fence));
    else if (heading || RULE.test(line)) {
      nodes.push(heading ? element(`h${Math.min(heading[1].length + 1, 6)}`, {}, inline(heading[2])) : element("hr"));
      at += 1;
    } else if (depth < MAX_DEPTH && QUOTE.test(line)) {
      const quoted = takeWhile((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if (depth < MAX_DEPTH && item) nodes.push(list(item));
    else nodes.push(startsTable() ? table() : paragraph());
  }
  return nodes;
}

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);
