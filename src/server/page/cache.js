// The cache's tree, the slots and the recent requests, read again every second while they are in view.

import { Refusal, json } from "./api.js";
import { conversation } from "./chat.js";
import { byId, element, number, pause, say, shape, size } from "./dom.js";
import { chosenModel, isLoaded } from "./models.js";
import { showSlots } from "./slots.js";

const ROW = 20;
const TIERS = { device: "device", ram: "RAM", disk: "disk" };

/** A row for each branch, below the one that it leaves, on a scale of tokens. */
function drawTree({ branches, n_branches, place }) {
  if (!branches.length) return element("p", { class: "quiet" }, "Nothing is cached yet.");
  const children = (parent) => branches.flatMap((branch, index) => (branch.parent === parent ? [index] : []));
  // Later forks go nearer, so that no line crosses a branch.
  const below = (parent) => children(parent).sort((a, b) => branches[b].start - branches[a].start).flatMap((index) => [index, ...below(index)]);
  const order = below(null);
  const longest = Math.max(...branches.map(({ runs }) => runs.at(-1).end));
  const x = (tokens) => `${(88 * tokens) / longest}%`;
  const y = (index) => ROW * (order.indexOf(index) + 0.5);

  const draw = ({ parent, start, runs, checkpoints }, index) => {
    const bars = runs.map(({ end, tier }, at) => {
      const from = runs[at - 1]?.end ?? start;
      const title = shape("title", {}, `Tokens ${number(from)} to ${number(end)}: ${TIERS[tier] ?? "no pages"}`);
      return shape("rect", { class: tier ?? "none", x: x(from), width: x(end - from), y: y(index) - 3, height: 6 }, title);
    });
    const marks = checkpoints.map(({ end, tier }) => {
      const title = shape("title", {}, `Checkpoint at ${number(end)}: ${TIERS[tier]}`);
      return shape("svg", { x: x(end), y: y(index) }, shape("path", { class: tier, d: "M0 -7 6 0 0 7 -6 0Z" }, title));
    });
    const fork = parent !== null && shape("line", { x1: x(start), x2: x(start), y1: y(parent) + 3, y2: y(index) + 3 });
    const end = runs.at(-1).end;
    return [fork, ...bars, ...marks, shape("text", { x: x(end), dx: 9, y: y(index) + 4 }, number(end))];
  };
  // The open conversation's way, from its end up to the root.
  const way = [];
  for (let { branch = null, tokens: end } = place ?? {}; branch !== null; branch = branches[branch].parent) {
    const { start } = branches[branch];
    const title = shape("title", {}, `This conversation, tokens ${number(start)} to ${number(end)}`);
    way.push(shape("rect", { class: "own", x: x(start), width: x(end - start), y: y(branch) - 8, height: 16, rx: 3 }, title));
    end = start;
  }
  const label = `${number(n_branches)} branches, of up to ${number(longest)} tokens`;
  const rest = n_branches - branches.length;
  return element("div", {},
    shape("svg", { height: ROW * branches.length, role: "img", "aria-label": label }, way, branches.flatMap(draw)),
    rest > 0 && element("p", { class: "quiet" }, `and ${number(rest)} older branches`));
}

function describePlace(engines, tokens) {
  if (!tokens.length) return "";
  const found = Math.max(...engines.map(({ place }) => place?.tokens ?? 0));
  return `The tree has ${number(found)} of this conversation's ${number(tokens.length)} tokens.`;
}

function show({ engines, slot_files, files }, tokens) {
  say(byId("place"), describePlace(engines, tokens));
  const total = (name) => engines.reduce((sum, { usage }) => sum + usage[name], 0);
  byId("usage").textContent = `${number(total("device_pages"))} pages on the device, ${number(total("pinned_pages"))} of them in use · ${size(total("ram_bytes"))} in RAM · ${size(total("disk_bytes"))} on disk`;
  const tree = (engine, index) => element("div", {}, engines.length > 1 && `Replica ${index}`, drawTree(engine));
  byId("tree").replaceChildren(...engines.map(tree));
  showSlots(engines.flatMap(({ slots }) => slots), slot_files, files);
  const row = ({ slot, tokens, reused, tier, shortfall }) =>
    element("tr", {}, [`${slot}`, number(tokens), number(reused), TIERS[tier] ?? "", shortfall].map((text) => element("td", {}, text)));
  byId("requests").replaceChildren(...engines.flatMap(({ requests }) => requests).map(row));
}

let tokenized = { key: null, tokens: [] };

/** The tokens of the branch that is shown, without a reply that is still being written. */
async function ownTokens(model) {
  const { head, writing } = conversation;
  const last = conversation.messages.get(head.current === writing?.id ? writing.parent : head.current);
  if (!last) return [];
  const key = JSON.stringify([model, last.id, last.text.length, head.system, head.settings.thinking]);
  if (key !== tokenized.key) {
    const request = { ...conversation.request(last.id), model, add_generation_prompt: false };
    // A conversation that this model cannot read has no place in its tree.
    const tokens = await json("ui/tokens?autoload=false", request).catch((error) => (error instanceof Refusal ? [] : Promise.reject(error)));
    tokenized = { key, tokens };
  }
  return tokenized.tokens;
}

export async function watchCache() {
  let shown = "";
  const showFault = (text) => {
    say(byId("cache-fault"), text);
    byId("cache-state").hidden = Boolean(text);
  };
  for (; ; await pause(1000)) {
    const model = chosenModel();
    if (document.hidden || !byId("cache").offsetParent || !model) continue;
    // Asking would load it.
    if (!isLoaded(model)) {
      showFault("This model is not loaded. A message loads it.");
      continue;
    }
    try {
      const tokens = await ownTokens(model.id);
      const state = await json("cache?autoload=false", { model: model.id, tokens });
      const latest = JSON.stringify([state, tokens.length]);
      if (latest !== shown) show(state, tokens);
      shown = latest;
      showFault("");
    } catch (error) {
      showFault(error.message);
      // The route is switched off.
      if (error.status === 501) return;
    }
  }
}
