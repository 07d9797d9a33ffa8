import { watchCache } from "./cache.js";
import { find, open, refresh, startChat } from "./chat.js";
import { byId } from "./dom.js";
import { migrate } from "./files.js";
import { startList } from "./list.js";
import { watchModels } from "./models.js";
import { startSettings } from "./settings.js";

/** A narrow window shows one view at a time. */
function showView() {
  const shown = ["#list", "#cache"].includes(location.hash) ? location.hash : "#chat";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === shown ? "page" : null;
    document.querySelector(link.hash).classList.toggle("shown", link.hash === shown);
  }
}

addEventListener("hashchange", showView);
showView();
await open((await migrate()) ?? (await find(sessionStorage.getItem("open") ?? "")));
startChat();
startList();
startSettings();
watchModels(() => {
  refresh();
  if (!document.activeElement?.offsetParent) byId("text").focus();
});
watchCache();
