// Nodes from the list into which the server parses Markdown.

import { json } from "./api.js";
import { copyButton, element, patch, pause } from "./dom.js";

/** The least time between two parses of a reply that is being written, in milliseconds. */
const INTERVAL = 60;

/** An element for a tag, and the node inside it that takes its children. */
function open(tag, detail) {
  if (tag === "pre") {
    const code = element("code");
    const copy = copyButton((own) => own.closest(".code").querySelector("code").textContent.replace(/\n$/, ""));
    const bar = element("div", { class: "row quiet" }, element("span", {}, detail ?? ""), copy);
    return [element("div", { class: "code" }, bar, element("pre", { tabindex: 0 }, code)), code];
  }
  if (tag === "table") {
    const table = element("table");
    return [element("div", { class: "wide", tabindex: 0 }, table), table];
  }
  const attributes = {
    a: { href: detail, title: detail, target: "_blank", rel: "noreferrer" },
    ol: { start: detail },
    th: { class: detail },
    td: { class: detail },
  };
  const node = element(tag, attributes[tag]);
  return [node, node];
}

function build(items) {
  const parents = [element("div")];
  for (const item of items) {
    if (item === null) parents.pop();
    else if (typeof item === "string") parents.at(-1).append(item);
    else {
      const [outer, inner] = open(...item);
      parents.at(-1).append(outer);
      parents.push(inner);
    }
  }
  parents[0].normalize();
  return parents[0];
}

/** The last parse of each message, so that showing it again needs no server. */
const parsed = new WeakMap();

/**
 * Returns a function that brings `node` up to date with `message.text`. Each change to the page is made inside `around`.
 * A text that the server has not parsed is shown as it is.
 */
export function markdownView(node, message, around) {
  const show = (model) => around(() => patch(node, model));
  const showPlain = () => show(element("div", {}, message.text && element("p", {}, message.text)));
  if (parsed.has(message)) show(build(parsed.get(message).items));
  else showPlain();
  let isParsing = false;
  return async () => {
    if (isParsing) return;
    isParsing = true;
    try {
      for (let text; (text = message.text) !== (parsed.get(message)?.text ?? ""); await pause(INTERVAL)) {
        const items = await json("ui/markdown", { text });
        parsed.set(message, { text, items });
        show(build(items));
      }
      if (parsed.has(message)) show(build(parsed.get(message).items));
    } catch {
      showPlain();
    }
    isParsing = false;
  };
}
