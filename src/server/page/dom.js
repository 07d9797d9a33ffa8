// Every node is made here. Strings become text nodes, so nothing is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

/** An attribute that is a function listens for the event of its name, and one that is false is left out. */
export const element = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const shape = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const button = (label, click, attributes = {}) => element("button", { type: "button", click, ...attributes }, label);

export const number = (value) => Math.round(value).toLocaleString("en");

export const size = (bytes) => (bytes < 2 ** 20 ? `${number(bytes / 2 ** 10)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Shows a text in a node, or hides the node if there is none. */
export function say(node, text) {
  if (node.textContent !== (text ?? "")) node.textContent = text ?? "";
  node.hidden = !text;
}

/** Gives `node` the children of `model`, and keeps those that it can, so that a click or a selection outlasts it. */
export function patch(node, model) {
  const wanted = [...model.childNodes];
  while (node.childNodes.length > wanted.length) node.lastChild.remove();
  wanted.forEach((fresh, index) => {
    const old = node.childNodes[index];
    if (!old) node.append(fresh);
    else if (old instanceof Text && fresh instanceof Text && fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else if (!old.cloneNode().isEqualNode(fresh.cloneNode())) old.replaceWith(fresh);
    else if (!(old instanceof HTMLButtonElement)) patch(old, fresh);
  });
}

export function onEnter(editor, act) {
  editor.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    act();
  });
}

/** Resolves to whether it worked. `navigator.clipboard` exists only over HTTPS and on localhost. */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  const give = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", give);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", give);
  return isCopied;
}

/** `textOf` takes the button. */
export function copyButton(textOf) {
  const own = button("Copy", async () => {
    own.textContent = (await copy(textOf(own))) ? "Copied" : "Not copied";
    setTimeout(() => (own.textContent = "Copy"), 2000);
  }, { "aria-live": "polite" });
  return own;
}
