// The slots, and the files in which they are saved.

import { json } from "./api.js";
import { button, byId, element, number, size } from "./dom.js";
import { chosenModel } from "./models.js";

/** Asks first if a file of that name exists. */
async function maySave(slot, filename) {
  const { engines, named_file } = await json("cache", { model: chosenModel().id, filename });
  const { tokens } = engines.flatMap(({ slots }) => slots)[slot];
  const contents = tokens ? `the ${number(tokens)} tokens of slot ${slot}` : `slot ${slot}, which is empty`;
  return !named_file || confirm(`Replace ${filename} (${size(named_file.bytes)}) with ${contents}?`);
}

async function act(slot, action) {
  const tell = (className, textContent) => Object.assign(byId("outcome"), { className, textContent });
  const filename = byId("slot-file").value;
  try {
    if (action === "save" && !(await maySave(slot, filename))) return tell("quiet", `${filename} is left as it is`);
    const reply = await json(`slots/${slot}?action=${action}`, { model: chosenModel().id, filename });
    tell("quiet", `Slot ${slot}: ${action}d ${number(reply.n_saved ?? reply.n_restored ?? reply.n_erased)} tokens`);
  } catch (error) {
    tell("fault", error.message);
  }
}

let shownFiles = "";

function showFiles(files) {
  if (JSON.stringify(files) === shownFiles) return;
  shownFiles = JSON.stringify(files);
  const choice = ({ name, bytes }) => element("li", {}, button(name, () => (byId("slot-file").value = name)), ` ${size(bytes)}`);
  byId("slot-files").replaceChildren(...files.map(choice));
}

/** Rows are made once, so that a button keeps the focus. */
export function showSlots(slots, hasFiles, files) {
  byId("file-name").hidden = !hasFiles;
  byId("no-files").hidden = hasFiles;
  showFiles(files);
  const actions = hasFiles ? ["Save", "Restore", "Erase"] : ["Erase"];
  const row = ({ id }) => {
    const buttons = actions.map((name) => button(name, () => act(id, name.toLowerCase())));
    return element("tr", {}, element("th", { scope: "row" }, `Slot ${id}`), element("td"), element("td", {}, buttons));
  };
  const table = byId("slots");
  if (table.querySelectorAll("button").length !== slots.length * actions.length) table.replaceChildren(...slots.map(row));
  for (const [index, { tokens, busy }] of slots.entries()) {
    table.rows[index].cells[1].textContent = `${number(tokens)} tokens${busy ? ", busy" : ""}`;
  }
}
