// Calls to the server, with the API key if it asks for one.

import { byId } from "./dom.js";

const SILENT = "The server does not answer. It may have stopped, or the network may be down.";
const CUT_OFF = "The connection to the server was lost before the reply ended.";

/** The server's answer that it will not do something. */
export class Refusal extends Error {
  constructor(status, error) {
    const isTooLong = error?.type === "exceed_context_size_error";
    const tooLong = `The conversation would take ${error?.n_prompt_tokens} tokens, and the context holds ${error?.n_ctx}. Shorten the message, delete an earlier one, or start a new chat.`;
    super(isTooLong ? tooLong : (error?.message ?? `The server answered ${status}.`));
    this.status = status;
  }
}

let asking = null;

/** Resolves once the user has entered a key. It is kept only as long as the tab. */
function askForKey() {
  asking ??= new Promise((resolve) => {
    const form = byId("key");
    const input = byId("key-text");
    input.setAttribute("placeholder", sessionStorage.getItem("key") ? "That key was refused" : "");
    form.hidden = false;
    input.focus();
    form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem("key", input.value.trim());
      input.value = "";
      form.hidden = true;
      asking = null;
      resolve();
    };
  });
  return asking;
}

/** Puts our own words in place of the browser's for a failure of the network. */
const orElse = (promise, message) => promise.catch((cause) => Promise.reject(new Error(message, { cause })));

export async function call(path, body, signal) {
  for (;;) {
    const entered = sessionStorage.getItem("key");
    // A header holds bytes, so a key goes as its UTF-8.
    const key = String.fromCharCode(...new TextEncoder().encode(entered ?? ""));
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const request = { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal };
    const response = await orElse(fetch(path, request), SILENT);
    if (response.ok) return response;
    if (response.status !== 401) throw new Refusal(response.status, (await response.json().catch(() => null))?.error);
    if (entered === sessionStorage.getItem("key")) await askForKey();
  }
}

export const json = async (path, body, signal) => orElse((await call(path, body, signal)).json(), SILENT);

/** The data of each server-sent event, up to [DONE]. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await orElse(reader.read(), CUT_OFF);
    if (done) throw new Error(CUT_OFF);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice(6))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Refusal(event.error.code, event.error);
      yield event;
    }
  }
}
