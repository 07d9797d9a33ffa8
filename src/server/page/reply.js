// Has the model write a reply into its message.

import { call, events } from "./api.js";
import { chosenModel } from "./models.js";

/** The most time between two saves of a reply that is being written, in milliseconds. */
const SAVE_INTERVAL = 300;

/**
 * Goes on from what `reply` already holds, and calls `onChange` with the prompt's progress whenever there is news.
 * Returns the error that ended it, if one did.
 */
export async function write(conversation, reply, onChange) {
  conversation.running?.abort();
  const controller = new AbortController();
  Object.assign(conversation, { running: controller, writing: reply });
  // This is what stays stored if the page is closed.
  Object.assign(reply, { ending: "interrupted", fault: undefined, timings: undefined });
  const save = () => conversation.save(reply);
  const saving = setInterval(save, SAVE_INTERVAL);
  addEventListener("pagehide", save);
  const request = {
    ...conversation.request(reply.id),
    model: chosenModel()?.id,
    continue_final_message: Boolean(reply.text || reply.reasoning),
    stream: true,
    return_progress: true,
    timings_per_token: true,
  };
  onChange();
  let failure;
  try {
    for await (const event of events(await call("v1/chat/completions", request, controller.signal))) {
      const { delta, finish_reason } = event.choices[0] ?? {};
      reply.text += delta?.content ?? "";
      reply.reasoning = (reply.reasoning ?? "") + (delta?.reasoning_content ?? "");
      reply.timings = event.timings ?? reply.timings;
      if (finish_reason) reply.ending = finish_reason === "length" ? "limit" : undefined;
      onChange(event.prompt_progress);
    }
  } catch (error) {
    if (controller.signal.aborted) reply.ending = "stopped";
    else failure = error;
    reply.fault = failure?.message;
  }
  clearInterval(saving);
  removeEventListener("pagehide", save);
  // What is shown as finished is stored.
  await save();
  if (conversation.running === controller) Object.assign(conversation, { running: null, writing: null });
  onChange();
  return failure;
}
