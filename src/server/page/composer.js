// The message box and its images. What is in them is stored, for each conversation, until it is sent.

import { json } from "./api.js";
import { button, byId, element, onEnter, say } from "./dom.js";
import { chosenModel, takesImages } from "./models.js";
import { readDraft, writeDraft } from "./store.js";

/** The id under which the draft is stored. */
let owner = null;
let images = [];
/** Settles once every file that was given has been checked. */
let checking = Promise.resolve();

export const complain = (text) => say(byId("refusal"), text);

function showImages() {
  const thumbnail = (src, index) => button(element("img", { src, alt: "Remove this image" }), () => setImages(images.toSpliced(index, 1)));
  byId("attachments").replaceChildren(...images.map(thumbnail));
}

function setImages(changed) {
  images = changed;
  writeDraft(owner, "images", images);
  showImages();
}

function setText(text) {
  byId("text").value = text;
  writeDraft(owner, "text", text);
}

export async function showDraft(id) {
  if (id === owner) return;
  const isFirst = owner === null;
  owner = id;
  images = [];
  // At the start, the user may have begun to type.
  if (!isFirst) byId("text").value = "";
  complain("");
  const [text, stored] = await Promise.all([readDraft(id, "text"), readDraft(id, "images")]);
  if (id !== owner) return;
  byId("text").value ||= text ?? "";
  images = stored ?? [];
  showImages();
}

/** The draft stays as it is, and is stored under another id from now on. */
export function moveDraft(id) {
  writeDraft(owner, "text", "");
  writeDraft(owner, "images", []);
  owner = id;
  setText(byId("text").value);
  setImages(images);
}

/** Puts a message back before whatever has been typed since. */
export function giveBack(message) {
  setText([message.text, byId("text").value].filter(Boolean).join("\n\n"));
  setImages([...message.images, ...images]);
}

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("it cannot be read"));
    reader.readAsDataURL(file);
  });

/** The server reads each file first, so that none is attached that it would refuse later. */
async function attach(files) {
  const refusals = [];
  for (const file of files) {
    try {
      if (!takesImages()) throw new Error("this model reads only text");
      const url = await dataUrl(file);
      const content = [{ type: "image_url", image_url: { url } }];
      await json("v1/chat/completions/input_tokens", { model: chosenModel().id, messages: [{ role: "user", content }] });
      setImages([...images, url]);
    } catch (error) {
      refusals.push(`${file.name} was not attached: ${error.message.replace(/^messages\S*: /, "")}`);
    }
  }
  complain(refusals.join("\n"));
  return !refusals.length;
}

/** `canSend` says whether `send` may be called now. */
export function startComposer(canSend, send) {
  let pending = 0;
  const add = (files) => {
    pending += 1;
    checking = checking.then(() => attach(files)).finally(() => (pending -= 1));
  };
  const submit = async () => {
    if (pending && !(await checking)) return;
    const message = { text: byId("text").value, images };
    if (!canSend() || !(message.text.trim() || images.length)) return;
    setText("");
    setImages([]);
    complain("");
    send(message);
  };
  onEnter(byId("text"), submit);
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  byId("text").oninput = () => writeDraft(owner, "text", byId("text").value);
  byId("attach").onclick = () => byId("file").click();
  byId("file").onchange = ({ target }) => {
    add([...target.files]);
    target.value = "";
  };
  // Office programs put a picture of the text beside the text.
  byId("text").onpaste = ({ clipboardData }) => {
    if (clipboardData.files.length && !clipboardData.getData("text/plain")) add([...clipboardData.files]);
  };
  byId("chat").ondragover = (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
  byId("chat").ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    add([...event.dataTransfer.files]);
  };
}
