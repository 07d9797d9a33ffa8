// The open conversation's system prompt and sampling. New conversations start with what was last chosen.

import { conversation } from "./chat.js";
import { byId } from "./dom.js";

const NUMBERS = ["temperature", "top_p", "max_tokens"];

export function startSettings() {
  const dialog = byId("settings");
  const form = dialog.querySelector("form");
  const fields = form.elements;
  byId("show-settings").onclick = () => {
    const { system, settings } = conversation.head;
    fields.system.value = system;
    for (const name of [...NUMBERS, "thinking"]) fields[name].value = settings[name] ?? "";
    dialog.showModal();
  };
  byId("cancel-settings").onclick = () => dialog.close();
  form.onsubmit = () => {
    const settings = {};
    for (const name of NUMBERS.filter((name) => fields[name].value)) settings[name] = fields[name].valueAsNumber;
    if (fields.thinking.value) settings.thinking = fields.thinking.value === "true";
    const changes = { system: fields.system.value, settings };
    conversation.update(changes);
    localStorage.setItem("settings", JSON.stringify(changes));
  };
}
