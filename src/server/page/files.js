// A conversation as a file, in the format of docs/chat.md, which `segno run` reads and writes too.

import { Conversation } from "./conversation.js";
import { element } from "./dom.js";

const FORMAT = "segno-conversation";
const VERSION = 1;

export function download(conversation) {
  const all = [...conversation.messages.values()];
  const indices = new Map(all.map(({ id }, index) => [id, index]));
  const entry = ({ parent, role, text, reasoning, images, ending }) => ({
    parent: indices.get(parent) ?? null,
    role,
    text,
    reasoning: reasoning || undefined,
    images: images?.length ? images : undefined,
    ending,
  });
  const { title, system, settings, current } = conversation.head;
  const file = { format: FORMAT, version: VERSION, title, system, settings, current: indices.get(current) ?? null, messages: all.map(entry) };
  const href = URL.createObjectURL(new Blob([JSON.stringify(file, null, 2)], { type: "application/json" }));
  element("a", { href, download: `${title}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const isText = (value) => typeof value === "string";
const isIndexBefore = (index, end) => index == null || (Number.isInteger(index) && index >= 0 && index < end);

function isEntry(entry, index) {
  const { parent, role, text, reasoning, images, ending } = entry ?? {};
  const hasImages = Array.isArray(images ?? []) && (images ?? []).every((url) => isText(url) && url.startsWith("data:"));
  return isIndexBefore(parent, index) && ["user", "assistant"].includes(role) && [text, reasoning ?? "", ending ?? ""].every(isText) && hasImages;
}

/** Stores a file's conversation as a new one. */
async function add({ title, system, settings, current, messages }) {
  const conversation = new Conversation({ system: system ?? "", settings: { ...settings } });
  const ids = [];
  for (const { parent, role, text, reasoning, images, ending, timings, fault } of messages) {
    ids.push(conversation.insert(ids[parent] ?? null, { role, text, reasoning, images, ending, timings, fault }).id);
  }
  const changes = { title: title || conversation.defaultTitle(), current: ids[current] ?? null, updated: Date.now() };
  return { conversation, isStored: await conversation.update(changes) };
}

export async function upload(file) {
  const saved = await new Response(file).json().catch(() => null);
  if (saved?.format !== FORMAT) throw new Error(`${file.name} is not a conversation that segno saved.`);
  if (saved.version > VERSION) throw new Error(`${file.name} is of version ${saved.version}, which needs a newer segno.`);
  const { title, system, current, messages } = saved;
  const isWhole = Array.isArray(messages) && messages.every(isEntry) && isIndexBefore(current, messages.length);
  if (!isWhole || ![title ?? "", system ?? ""].every(isText)) throw new Error(`${file.name} is damaged.`);
  return (await add(saved)).conversation;
}

/** The page of segno 0.1.0 kept one list of messages in the tab. Returns it as a conversation, if there is one. */
export async function migrate() {
  const list = JSON.parse(sessionStorage.getItem("chat") ?? "[]");
  if (!list.length) return null;
  const messages = list.map((message, index) => ({ ...message, parent: index - 1 }));
  const { conversation, isStored } = await add({ messages, current: list.length - 1 });
  if (isStored) sessionStorage.removeItem("chat");
  return conversation;
}
