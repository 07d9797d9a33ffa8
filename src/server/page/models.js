// The server's models and the choice among them. Asking for them again and again also shows whether it is there.

import { json } from "./api.js";
import { byId, element, pause, say } from "./dom.js";

/** How long an answer may take before the server counts as gone, in milliseconds. */
const PATIENCE = 20_000;

let models = [];

/** Its entry in `/v1/models`, once there is one. */
export const chosenModel = () => models.find(({ id }) => id === localStorage.getItem("model")) ?? models.find(isLoaded) ?? models[0];

/** Only a server of several models gives a status. */
export const isLoaded = ({ status }) => !status || status.value === "loaded";

export const takesImages = () => chosenModel()?.architecture?.input_modalities?.includes("image") ?? false;

function show() {
  const menu = byId("models");
  const ids = models.map(({ id }) => id);
  if (ids.join("\n") !== [...menu.options].map(({ value }) => value).join("\n")) {
    menu.replaceChildren(...ids.map((id) => element("option", { value: id }, id)));
  }
  if (menu.value !== chosenModel()?.id) menu.value = chosenModel()?.id;
  menu.hidden = models.length < 2;
  say(byId("model"), models.length === 1 ? ids[0] : "");
  byId("attach").hidden = !takesImages();
}

/** Calls `onConnect` each time that the server begins to answer. */
export async function watchModels(onConnect) {
  byId("models").onchange = ({ target }) => {
    localStorage.setItem("model", target.value);
    show();
  };
  for (let isConnected = false; ; await pause(isConnected ? 3000 : 1000)) {
    if (document.hidden && isConnected) continue;
    try {
      models = (await json("v1/models", undefined, AbortSignal.timeout(PATIENCE))).data;
      show();
      say(byId("notice"), models.length ? "" : "The server has no model.");
      if (!isConnected) onConnect();
      isConnected = true;
    } catch (error) {
      isConnected = false;
      say(byId("notice"), error.message);
    }
  }
}
