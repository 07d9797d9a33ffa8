// The browser's database, which docs/chat.md describes. Each message is a record of its own, so two tabs that add to one
// conversation make two branches, and a reply that is being written does not write the images again.

import { byId, say } from "./dom.js";

const VERSION = 1;
const STORES = ["conversations", "messages", "drafts"];

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

function complain(error) {
  say(byId("storage-fault"), `This browser is not keeping your conversations (${error?.name}). Export those that you need.`);
}

async function connect() {
  const request = indexedDB.open("segno", VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("conversations", { keyPath: "id" });
    request.result.createObjectStore("messages", { keyPath: ["conversation", "id"] });
    request.result.createObjectStore("drafts");
  };
  const connection = await result(request);
  connection.onversionchange = () => connection.close();
  return connection;
}

const database = await connect().catch(complain);

/** Every key that starts with this conversation's id. */
const within = (id) => IDBKeyRange.bound([id], [id, []]);

/** Runs `work` on the stores in one transaction. Resolves to whether it was written. */
function write(work) {
  return new Promise((resolve) => {
    if (!database) return resolve(false);
    const transaction = database.transaction(STORES, "readwrite");
    transaction.oncomplete = () => resolve(true);
    transaction.onabort = () => {
      complain(transaction.error);
      resolve(false);
    };
    // What is committed at once is written even if the page is closing.
    const waitsForReads = work(Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)])));
    if (!(waitsForReads instanceof Promise)) transaction.commit();
  }).catch(complain);
}

const read = async (store, range) => (database ? result(database.transaction(store).objectStore(store).getAll(range)) : []);

export const listHeads = async () => (await read("conversations")).sort((a, b) => b.updated - a.updated);

export const readHead = async (id) => (await read("conversations", id))[0];

export const readMessages = async (id) => (await read("messages", within(id))).sort((a, b) => a.order - b.order);

/** Writes only `changes` over what is stored, which another tab may have changed. If nothing is, all of it is written. */
export const writeHead = (head, changes, allMessages) =>
  write(async ({ conversations, messages }) => {
    const stored = await result(conversations.get(head.id));
    conversations.put({ ...(stored ?? head), ...changes });
    if (!stored) allMessages.forEach((message) => messages.put(message));
  });

export const writeMessage = (message) => write(({ messages }) => messages.put(message));

export const deleteMessages = (gone) => write(({ messages }) => gone.forEach(({ conversation, id }) => messages.delete([conversation, id])));

export const deleteConversation = (id) =>
  write(({ conversations, messages, drafts }) => {
    conversations.delete(id);
    messages.delete(within(id));
    drafts.delete(within(id));
  });

/** `part` is "text" or "images". */
export const readDraft = async (id, part) => (await read("drafts", [id, part]))[0];

export const writeDraft = (id, part, value) => write(({ drafts }) => (value.length ? drafts.put(value, [id, part]) : drafts.delete([id, part])));
