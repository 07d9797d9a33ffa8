// The conversation. It lives in this tab alone, and outlasts a reload.

import { call, events } from "./api.js";
import { button, byId, element, number } from "./dom.js";
import { markdown } from "./markdown.js";

/** Each has `role` and `text`, and perhaps `images`, `reasoning`, `timings`, `progress` and `fault`. */
let messages = JSON.parse(sessionStorage.getItem("chat") ?? "[]");
let attached = [];
/** Aborts the reply that is being written. */
let running = null;

function remember() {
  try {
    sessionStorage.setItem("chat", JSON.stringify(messages));
  } catch {
    // Images can exceed the browser's quota. An older conversation must not come back in this one's place.
    sessionStorage.removeItem("chat");
  }
}

function forRequest({ role, text, images, reasoning }) {
  const pictures = (images ?? []).map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: pictures.length ? [...pictures, { type: "text", text }] : text, reasoning_content: reasoning };
}

function summary({ timings, progress }) {
  if (!timings?.predicted_n) {
    if (!progress) return [];
    const { processed, total } = progress;
    return [element("progress", { value: processed, max: total, "aria-label": "Prompt" }), `${number(processed)} of ${number(total)} prompt tokens`];
  }
  const { predicted_n, predicted_per_second, cache_n, prompt_n } = timings;
  return [`${number(predicted_n)} tokens at ${predicted_per_second.toFixed(1)} a second · ${number(cache_n)} of ${number(cache_n + prompt_n)} prompt tokens reused`];
}

/** A reply's node, with a function that brings it up to date and leaves the reasoning folded or not. */
function replyView(message, index) {
  const [thoughts, body, facts] = [element("div"), element("div", { class: "body" }), element("span", { class: "row" })];
  const reasoning = element("details", {}, element("summary", {}, "Reasoning"), thoughts);
  const [fault, again] = [element("p", { class: "fault", role: "alert" }), button("Regenerate", () => answer(index))];
  const update = () => {
    [thoughts.textContent, reasoning.hidden] = [message.reasoning, !message.reasoning];
    [fault.textContent, fault.hidden] = [message.fault, !message.fault];
    body.replaceChildren(...markdown(message.text));
    facts.replaceChildren(...summary(message));
  };
  update();
  const footer = element("footer", { class: "row quiet" }, again, facts);
  return [element("article", { class: "assistant" }, reasoning, body, fault, footer), update];
}

function questionView(message, index) {
  const edit = () => {
    const editor = element("textarea", { "aria-label": "Edited message" }, message.text);
    const save = () => {
      message.text = editor.value;
      answer(index + 1);
    };
    const cancel = () => {
      const plain = questionView(message, index);
      view.replaceWith(plain);
      plain.querySelector("button").focus();
    };
    onEnter(editor, save);
    editor.addEventListener("keydown", ({ key }) => key === "Escape" && cancel());
    view.replaceChildren(editor, element("footer", { class: "row" }, button("Save and send", save), button("Cancel", cancel)));
    editor.focus();
  };
  const images = (message.images ?? []).map((src) => element("img", { src, alt: "An attached image" }));
  const footer = element("footer", { class: "row quiet" }, button("Edit", edit));
  const view = element("article", { class: "user" }, element("div", { class: "body" }, images, message.text), footer);
  return view;
}

function showMessages() {
  const view = (message, index) => (message.role === "user" ? questionView(message, index) : replyView(message, index)[0]);
  byId("messages").replaceChildren(...messages.map(view));
}

/** Keeps the end in view, unless the user has scrolled away from it. */
function following(change, always = false) {
  const log = byId("messages");
  const atEnd = always || log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  [byId("stop").hidden, byId("send").hidden] = [!running, !!running];
  byId("messages").setAttribute("aria-busy", !!running);
}

/** Has the model answer the first `count` messages, in place of whatever followed them. */
async function answer(count) {
  running?.abort();
  const [controller, reply] = [new AbortController(), { role: "assistant", text: "", reasoning: "" }];
  setRunning(controller);
  messages.length = count;
  const history = messages.map(forRequest);
  showMessages();
  const [view, update] = replyView(reply, messages.push(reply) - 1);
  following(() => byId("messages").append(view), true);
  byId("text").focus();
  remember();
  let frame = 0;
  try {
    const request = { messages: history, stream: true, return_progress: true, timings_per_token: true };
    for await (const event of events(await call("v1/chat/completions", request, controller.signal))) {
      reply.text += event.choices[0]?.delta.content ?? "";
      reply.reasoning += event.choices[0]?.delta.reasoning_content ?? "";
      [reply.timings, reply.progress] = [event.timings ?? reply.timings, event.prompt_progress];
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => following(update));
    }
  } catch (error) {
    if (!controller.signal.aborted) reply.fault = error.message;
  }
  following(update);
  remember();
  if (running === controller) setRunning(null);
}

function onEnter(editor, act) {
  editor.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    act();
  });
}

function setAttached(images) {
  attached = images;
  const thumbnail = (src, index) => button(element("img", { src, alt: "Remove this image" }), () => setAttached(attached.toSpliced(index, 1)));
  byId("attachments").replaceChildren(...attached.map(thumbnail));
}

async function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => (reader.onloadend = resolve));
    if (reader.result) setAttached([...attached, reader.result]);
  }
}

function send() {
  const text = byId("text").value;
  if (running || !(text.trim() || attached.length)) return;
  messages.push({ role: "user", text, images: attached });
  byId("text").value = "";
  setAttached([]);
  answer(messages.length);
}

export function startChat() {
  following(showMessages, true);
  onEnter(byId("text"), send);
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  byId("stop").onclick = () => running?.abort();
  document.addEventListener("keydown", ({ key }) => key === "Escape" && running?.abort());
  byId("clear").onclick = () => {
    running?.abort();
    messages = [];
    remember();
    showMessages();
    byId("text").focus();
  };
  byId("attach").onclick = () => byId("file").click();
  byId("file").onchange = ({ target }) => attach([...target.files]).then(() => (target.value = ""));
  byId("text").onpaste = ({ clipboardData }) => void (byId("attach").hidden || attach([...clipboardData.files]));
}
