import { json } from "./api.js";
import { watchCache } from "./cache.js";
import { startChat } from "./chat.js";
import { byId } from "./dom.js";

/** A narrow window shows one view at a time. */
function showView() {
  const shown = location.hash === "#cache" ? "#cache" : "#chat";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === shown ? "page" : null;
    document.querySelector(link.hash).classList.toggle("shown", link.hash === shown);
  }
}

/** Waits for the model to load. */
async function properties() {
  for (; ; await new Promise((resolve) => setTimeout(resolve, 1000))) {
    try {
      return await json("props");
    } catch (error) {
      [byId("notice").textContent, byId("notice").hidden] = [error.message, false];
    }
  }
}

addEventListener("hashchange", showView);
showView();
startChat();
const { model_alias, modalities } = await properties();
byId("notice").hidden = true;
byId("model").textContent = model_alias;
byId("attach").hidden = !modalities.vision;
byId("text").focus();
watchCache();
