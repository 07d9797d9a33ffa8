// Calls to the server, with the API key if it asks for one.

import { byId } from "./dom.js";

let asking = null;

/** Resolves once the user has entered a key. It is kept only as long as the tab. */
function askForKey() {
  asking ??= new Promise((resolve) => {
    const [form, input] = [byId("key"), byId("key-text")];
    input.setAttribute("placeholder", sessionStorage.getItem("key") ? "That key was refused" : "");
    form.hidden = false;
    input.focus();
    form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem("key", input.value.trim());
      [input.value, form.hidden, asking] = ["", true, null];
      resolve();
    };
  });
  return asking;
}

export async function call(path, body, signal) {
  for (;;) {
    // A header holds bytes, so a key goes as its UTF-8.
    const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem("key") ?? ""));
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal });
    if (response.ok) return response;
    if (response.status !== 401) {
      const reply = await response.json().catch(() => null);
      throw new Error(reply?.error?.message ?? `The server answered ${response.status}`);
    }
    await askForKey();
  }
}

export const json = async (path, body) => (await call(path, body)).json();

/** The data of each server-sent event, up to [DONE]. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The reply was cut off");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice(6))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
