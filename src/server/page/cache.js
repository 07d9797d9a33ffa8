// The cache's tree, the slots and the recent requests, read again every second while they are in view.

import { json } from "./api.js";
import { button, byId, element, number, shape } from "./dom.js";

const ROW = 20;
const TIERS = { device: "device", ram: "RAM", disk: "disk" };

const size = (bytes) => `${(bytes / 2 ** 20).toFixed(1)} MiB`;

/** A row for each branch, below the one that it leaves, on a scale of tokens. */
function drawTree({ branches, n_branches }) {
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
  const label = `${number(n_branches)} branches, of up to ${number(longest)} tokens`;
  const rest = n_branches - branches.length;
  return element("div", {},
    shape("svg", { height: ROW * branches.length, role: "img", "aria-label": label }, branches.flatMap(draw)),
    rest > 0 && element("p", { class: "quiet" }, `and ${number(rest)} older branches`));
}

async function act(slot, action) {
  const outcome = byId("outcome");
  try {
    const reply = await json(`slots/${slot}?action=${action}`, { filename: byId("slot-file").value });
    const tokens = reply.n_saved ?? reply.n_restored ?? reply.n_erased;
    [outcome.className, outcome.textContent] = ["quiet", `Slot ${slot}: ${action}d ${number(tokens)} tokens`];
  } catch (error) {
    [outcome.className, outcome.textContent] = ["fault", error.message];
  }
}

/** Rows are made once, so that a button keeps the focus. */
function showSlots(slots, hasFiles) {
  [byId("file-name").hidden, byId("no-files").hidden] = [!hasFiles, hasFiles];
  const actions = hasFiles ? ["Save", "Restore", "Erase"] : ["Erase"];
  const row = ({ id }) => {
    const buttons = actions.map((name) => button(name, () => act(id, name.toLowerCase())));
    return element("tr", {}, element("th", { scope: "row" }, `Slot ${id}`), element("td"), element("td", {}, buttons));
  };
  const table = byId("slots");
  if (table.rows.length !== slots.length) table.replaceChildren(...slots.map(row));
  slots.forEach(({ tokens, busy }, index) => (table.rows[index].cells[1].textContent = `${number(tokens)} tokens${busy ? ", busy" : ""}`));
}

function show({ engines, slot_files }) {
  const total = (name) => engines.reduce((sum, { usage }) => sum + usage[name], 0);
  byId("usage").textContent = `${number(total("device_pages"))} pages on the device, ${number(total("pinned_pages"))} of them in use · ${size(total("ram_bytes"))} in RAM · ${size(total("disk_bytes"))} on disk`;
  const tree = (engine, index) => element("div", {}, engines.length > 1 && `Replica ${index}`, drawTree(engine));
  byId("tree").replaceChildren(...engines.map(tree));
  showSlots(engines.flatMap(({ slots }) => slots), slot_files);
  const row = ({ slot, tokens, reused, tier, shortfall }) =>
    element("tr", {}, [`${slot}`, number(tokens), number(reused), TIERS[tier] ?? "", shortfall].map((text) => element("td", {}, text)));
  byId("requests").replaceChildren(...engines.flatMap(({ requests }) => requests).map(row));
}

export async function watchCache() {
  for (let shown = ""; ; await new Promise((resolve) => setTimeout(resolve, 1000))) {
    if (document.hidden || !byId("cache").offsetParent) continue;
    try {
      const state = await json("cache");
      if (shown !== (shown = JSON.stringify(state))) show(state);
    } catch (error) {
      [shown, byId("usage").textContent] = ["", error.message];
    }
  }
}
