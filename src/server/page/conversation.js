// A conversation: a tree of messages, of which one branch is shown. Every change is stored as it is made.

import * as store from "./store.js";

const TITLE_LENGTH = 60;

/** `crypto.randomUUID` is missing over plain HTTP. */
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** Tells of a change to any conversation's title or place in the list. */
export const heads = new EventTarget();

export class Conversation {
  /** Aborts the reply that is being written, which is `writing`. */
  running = null;
  writing = null;

  /**
   * The head has `id`, `title`, `updated`, `system`, `settings`, and in `current` the id of the last message shown.
   * A message has `id`, `parent`, `order`, `role` and `text`, and perhaps `images`, `reasoning`, `timings`, `ending` and
   * `fault`.
   */
  constructor(head = {}, messages = []) {
    this.head = { id: newId(), title: "", updated: 0, system: "", settings: {}, current: null, ...head };
    this.messages = new Map(messages.map((message) => [message.id, message]));
  }

  static async load(id) {
    const head = await store.readHead(id);
    if (!head) return;
    const conversation = new Conversation(head, await store.readMessages(id));
    // The page may have closed between storing a message and storing the head.
    conversation.head.current = conversation.lastAfter(conversation.messages.has(head.current) ? head.current : null);
    return conversation;
  }

  /** A conversation is listed from its first message on. */
  get isNew() {
    return !this.head.updated;
  }

  /** The messages from the first to `last`. */
  branch(last = this.head.current) {
    const messages = [];
    for (let message = this.messages.get(last); message; message = this.messages.get(message.parent)) messages.push(message);
    return messages.reverse();
  }

  children(parent) {
    return [...this.messages.values()].filter((message) => message.parent === parent);
  }

  async update(changes) {
    Object.assign(this.head, changes);
    if (this.isNew) return false;
    const isWritten = await store.writeHead(this.head, changes, [...this.messages.values()]);
    heads.dispatchEvent(new Event("change"));
    return isWritten;
  }

  /** Adds a message without storing it. */
  insert(parent, fields) {
    const order = Math.max(Date.now(), ([...this.messages.values()].at(-1)?.order ?? 0) + 1);
    const message = { ...fields, conversation: this.head.id, id: newId(), parent, order };
    this.messages.set(message.id, message);
    return message;
  }

  /** Starts or lengthens a branch, and shows it. */
  add(parent, fields) {
    const message = this.insert(parent, fields);
    this.save(message);
    this.update({ current: message.id, updated: Date.now(), ...(!this.head.title && { title: this.defaultTitle() }) });
    return message;
  }

  defaultTitle() {
    const [first] = this.messages.values();
    return [...(first?.text ?? "").trim().replace(/\s+/g, " ").slice(0, 2 * TITLE_LENGTH)].slice(0, TITLE_LENGTH).join("") || "Untitled";
  }

  /** Resolves once this change, and so every earlier one, is stored. */
  async save(message) {
    if (this.messages.has(message.id)) await store.writeMessage(message);
  }

  /** The end of the latest branch that goes through a message, or through any if `id` is null. */
  lastAfter(id) {
    let last = id;
    while (this.children(last).length) last = this.children(last).at(-1).id;
    return last;
  }

  /** Shows that branch. */
  choose(id) {
    this.update({ current: this.lastAfter(id) });
  }

  /** A message and all that follow it, in any branch. */
  descendants(message) {
    const found = [message];
    for (const { id } of found) found.push(...this.children(id));
    return found;
  }

  remove(message) {
    const gone = this.descendants(message);
    if (gone.includes(this.writing)) this.running.abort();
    gone.forEach(({ id }) => this.messages.delete(id));
    store.deleteMessages(gone);
    if (this.messages.size) this.choose(message.parent);
    else this.delete();
  }

  /** Leaves it a new conversation with the same settings. */
  async delete() {
    this.running?.abort();
    this.messages.clear();
    Object.assign(this.head, { title: "", updated: 0, current: null });
    await store.deleteConversation(this.head.id);
    heads.dispatchEvent(new Event("change"));
  }

  /** The fields of a chat request for the branch that ends at `last`. A reply in which nothing was written is no turn. */
  request(last) {
    const turn = ({ role, text, images, reasoning }) => {
      const pictures = (images ?? []).map((url) => ({ type: "image_url", image_url: { url } }));
      const content = pictures.length ? [...pictures, { type: "text", text }] : text;
      return { role, content, reasoning_content: reasoning || undefined };
    };
    const { system, settings: { temperature, top_p, max_tokens, thinking } } = this.head;
    const turns = this.branch(last).filter(({ role, text, reasoning }) => role === "user" || text || reasoning).map(turn);
    return {
      messages: system ? [{ role: "system", content: system }, ...turns] : turns,
      temperature,
      top_p,
      max_tokens,
      chat_template_kwargs: thinking === undefined ? undefined : { enable_thinking: thinking },
    };
  }
}
