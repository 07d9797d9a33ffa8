// The list of conversations.

import { conversation, find, goTo, open } from "./chat.js";
import { heads } from "./conversation.js";
import { button, byId, element, say } from "./dom.js";
import { download, upload } from "./files.js";
import { listHeads } from "./store.js";

async function rename(chosen) {
  const title = prompt("A new name for this conversation", chosen.head.title)?.trim();
  if (title) await chosen.update({ title });
}

async function remove(chosen) {
  if (!confirm(`Delete “${chosen.head.title}”, with all its branches?`)) return;
  if (chosen === conversation) open();
  await chosen.delete();
}

function row({ id, title, updated }) {
  const action = (act) => async () => {
    const chosen = await find(id);
    // Another tab may have deleted it.
    if (chosen) act(chosen);
    else show();
  };
  const isOpen = id === conversation.head.id;
  const when = new Date(updated).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const buttons = [button("Rename", action(rename)), button("Export", action(download)), button("Delete", action(remove))];
  return element("li", { "aria-current": isOpen && "true" },
    button(title, action(goTo), { class: "title", title: `${title}\n${when}` }),
    element("div", { class: "row quiet" }, buttons));
}

let shown = "";

async function show() {
  const stored = await listHeads();
  // It is listed even if the browser does not keep it, so that it can be exported.
  const isMissing = !conversation.isNew && !stored.some(({ id }) => id === conversation.head.id);
  const all = isMissing ? [conversation.head, ...stored] : stored;
  const state = JSON.stringify([conversation.head.id, all.map(({ id, title, updated }) => [id, title, updated])]);
  if (state === shown) return;
  shown = state;
  byId("conversations").replaceChildren(...all.map(row));
  byId("no-conversations").hidden = all.length > 0;
}

export function startList() {
  const otherTabs = new BroadcastChannel("segno");
  otherTabs.onmessage = show;
  heads.addEventListener("change", () => {
    otherTabs.postMessage("change");
    show();
  });
  byId("import").onclick = () => byId("import-file").click();
  byId("import-file").onchange = async ({ target }) => {
    const [file] = target.files;
    target.value = "";
    try {
      goTo(await upload(file));
      say(byId("import-fault"), "");
    } catch (error) {
      say(byId("import-fault"), error.message);
    }
  };
  show();
}
