// How each message looks. `actions` has what its buttons do.

import { button, byId, copyButton, element, number, onEnter, say } from "./dom.js";
import { markdownView } from "./markdown.js";

const ENDINGS = new Map([
  ["stopped", "You stopped this reply."],
  ["limit", "This reply was cut off: it reached its limit of tokens, or filled the context."],
  ["context", "This reply was cut off: it filled the context."],
  ["interrupted", "This reply was interrupted before its end."],
]);

/** Keeps the end in view, unless the user has scrolled away from it. */
export function following(change, always = false) {
  const log = byId("messages");
  const atEnd = always || log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function summary(timings, progress) {
  if (!timings?.predicted_n) {
    if (!progress) return [];
    const { processed, total } = progress;
    return [element("progress", { value: processed, max: total, "aria-label": "Prompt" }), `${number(processed)} of ${number(total)} prompt tokens`];
  }
  const { predicted_n, predicted_per_second, cache_n, prompt_n } = timings;
  return [`${number(predicted_n)} tokens at ${Number(predicted_per_second).toFixed(1)} a second · ${number(cache_n)} of ${number(cache_n + prompt_n)} prompt tokens reused`];
}

/** The way to the other messages that were written in this one's place. */
function branches(conversation, message, actions) {
  const siblings = conversation.children(message.parent);
  const index = siblings.indexOf(message);
  const step = (sign, label, other) => button(sign, () => actions.choose(other, label), { "aria-label": label, disabled: !other && "" });
  return siblings.length > 1 && element("span", { class: "row branches" },
    step("‹", "Previous branch", siblings[index - 1]),
    `${index + 1} of ${siblings.length}`,
    step("›", "Next branch", siblings[index + 1]));
}

/** Returns the node, and a function that brings it up to date and leaves the reasoning folded or not. */
export function replyView(conversation, message, actions) {
  const thoughts = element("div");
  const reasoning = element("details", {}, element("summary", {}, "Reasoning"), thoughts);
  const body = element("div", { class: "body" });
  const ending = element("p", { class: "ending quiet" });
  const fault = element("p", { class: "fault", role: "alert" });
  const facts = element("span", { class: "row" });
  const goOn = button("Continue", () => actions.goOn(message));
  const showText = markdownView(body, message, (change) => (body.isConnected ? following(change) : change()));
  const update = (progress) => {
    const isCut = message !== conversation.writing && ENDINGS.has(message.ending);
    say(thoughts, message.reasoning);
    reasoning.hidden = !message.reasoning;
    say(fault, message.fault);
    say(ending, isCut && !message.fault ? ENDINGS.get(message.ending) : "");
    goOn.hidden = !isCut || message.id !== conversation.head.current || !(message.text || message.reasoning);
    facts.replaceChildren(...summary(message.timings, progress));
    showText();
  };
  update();
  const buttons = [copyButton(() => message.text), button("Regenerate", () => actions.regenerate(message)), goOn];
  const footer = element("footer", { class: "row quiet" }, branches(conversation, message, actions), buttons, facts);
  return { node: element("article", { class: "assistant", "data-id": message.id }, reasoning, body, ending, fault, footer), update };
}

export function questionView(conversation, message, actions) {
  const images = (message.images ?? []).map((src) => element("img", { src, alt: "An attached image" }));
  const body = element("div", { class: "body" }, images, message.text);
  const editButton = button("Edit", edit);
  const footer = element("footer", { class: "row quiet" }, branches(conversation, message, actions), editButton, button("Delete", () => actions.remove(message)));
  const node = element("article", { class: "user", "data-id": message.id }, body, footer);

  function edit() {
    const editor = element("textarea", { "aria-label": "Edited message" }, message.text);
    const save = () => (editor.value.trim() || images.length) && actions.edit(message, editor.value);
    const cancel = () => {
      node.replaceChildren(body, footer);
      editButton.focus();
    };
    const keydown = (event) => {
      if (event.key !== "Escape") return;
      // Elsewhere it stops a reply.
      event.stopPropagation();
      cancel();
    };
    onEnter(editor, save);
    const buttons = element("footer", { class: "row" }, button("Save and send", save), button("Cancel", cancel));
    node.replaceChildren(element("div", { keydown }, editor, buttons));
    editor.focus();
  }
  return { node, update() {} };
}
