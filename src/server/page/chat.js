// The conversation that is open, and what can be done in it.

import { Refusal } from "./api.js";
import { complain, giveBack, moveDraft, showDraft, startComposer } from "./composer.js";
import { Conversation, heads } from "./conversation.js";
import { byId } from "./dom.js";
import { following, questionView, replyView } from "./messages.js";
import { write } from "./reply.js";

/** The id of the draft of a conversation that has no message yet. */
const NEW_DRAFT = "new";

export let conversation = null;
/** Those whose replies are being written, by id. A reply goes on while another conversation is open. */
const busy = new Map();
/** The view of each message that is shown, by id. */
let views = new Map();

const draftId = () => (conversation.isNew ? NEW_DRAFT : conversation.head.id);

function showControls() {
  const isRunning = Boolean(conversation.running);
  byId("stop").hidden = !isRunning;
  byId("send").ariaDisabled = isRunning;
  byId("messages").ariaBusy = isRunning;
}

function showMessages() {
  const view = (message) => (message.role === "user" ? questionView : replyView)(conversation, message, actions);
  views = new Map(conversation.branch().map((message) => [message.id, view(message)]));
  byId("messages").replaceChildren(...[...views.values()].map(({ node }) => node));
  showControls();
}

/** Brings every message up to date, and parses those that could not be while the server was away. */
export function refresh() {
  for (const { update } of views.values()) update();
}

async function answer(reply) {
  const own = conversation;
  const onChange = (progress) => {
    if (own !== conversation) return;
    following(() => views.get(reply.id)?.update(progress));
    showControls();
  };
  busy.set(own.head.id, own);
  following(showMessages, true);
  byId("text").focus();
  const failure = await write(own, reply, onChange);
  if (!own.running) busy.delete(own.head.id);
  return failure;
}

const newReply = (parent) => conversation.add(parent, { role: "assistant", text: "", ending: "interrupted" });

/** A message that the server refuses goes back to the box, so that it cannot spoil the later ones. */
async function send({ text, images }) {
  const own = conversation;
  const question = own.add(own.head.current, { role: "user", text, images });
  moveDraft(draftId());
  const reply = newReply(question.id);
  const failure = await answer(reply);
  const isRefused = failure instanceof Refusal && failure.status >= 400 && failure.status < 500;
  if (!isRefused || own !== conversation || own.head.current !== reply.id || reply.text) return;
  remove(question);
  giveBack(question);
  complain(`The message was not sent. ${failure.message}`);
}

function remove(message) {
  conversation.remove(message);
  moveDraft(draftId());
  showMessages();
  byId("text").focus();
}

const actions = {
  edit(question, text) {
    answer(newReply(conversation.add(question.parent, { role: "user", text, images: question.images }).id));
  },
  regenerate(reply) {
    const isBlank = !reply.text && !reply.reasoning && !conversation.children(reply.id).length;
    if (isBlank) conversation.remove(reply);
    answer(newReply(reply.parent));
  },
  goOn: answer,
  choose(message, label) {
    conversation.choose(message.id);
    showMessages();
    const enabled = [...views.get(message.id).node.querySelectorAll(".branches button:enabled")];
    (enabled.find((step) => step.ariaLabel === label) ?? enabled[0]).focus();
  },
  remove(message) {
    const count = conversation.descendants(message).length - 1;
    if (confirm(`Delete this message and the ${count} after it?`)) remove(message);
  },
};

/** The one object for a conversation that this tab is changing, or else what is stored. */
export const find = async (id) => (id === conversation?.head.id ? conversation : (busy.get(id) ?? Conversation.load(id)));

/** Without an argument, a new conversation with the settings that were last chosen. */
export async function open(other) {
  conversation = other ?? new Conversation(JSON.parse(localStorage.getItem("settings") ?? "{}"));
  sessionStorage.setItem("open", conversation.head.id);
  following(showMessages, true);
  heads.dispatchEvent(new Event("change"));
  await showDraft(draftId());
}

/** Opens a conversation at the user's wish, and brings the chat into view. */
export function goTo(other) {
  open(other);
  location.hash = "#chat";
  dispatchEvent(new HashChangeEvent("hashchange"));
  byId("text").focus();
}

export function startChat() {
  startComposer(() => !conversation.running, send);
  byId("stop").onclick = () => {
    conversation.running?.abort();
    byId("text").focus();
  };
  document.addEventListener("keydown", ({ key, isComposing }) => {
    if (key === "Escape" && !isComposing && !byId("settings").open) conversation.running?.abort();
  });
  byId("new").onclick = () => goTo();
}
