// One picture's neighbours in three spaces, side by side.

import { $, api, card, differences, element, fill, framed, go, mainLabels, offer, state, thumbnail, view } from "./page.js";

// What a probe's training finds out or is given at one layer; the rest names a family of probes.
const OF_LAYER = ["id", "layer", "conditioning", "stopped_at"];
let file, probes, described, drawing = 0;

export function upload(chosen) {
  if (!chosen) return;
  file = chosen;
  go({ view: "neighbours", row: null });
}

const panels = [0, 1, 2].map((number) => {
  const choose = (name) => element("select", { id: name, change: (event) => go({ [name]: event.target.value }) });
  const [title, match, probe] = [element("h2"), choose(`match${number}`), choose(`probe${number}`)];
  const controls = element(
    "div",
    { class: "controls" },
    element("label", {}, "Right if same", match),
    number > 0 && element("label", { class: "wide" }, "Probe", probe),
  );
  const body = element("div", { id: `found${number}` });
  $("panels").append(element("section", { class: "panel" }, title, controls, body));
  return { title, match, probe, body };
});

/** Probes that differ only in layer, the most ordinary first. The slider stays within a family. */
function families(all, model) {
  const found = new Map();
  for (const probe of all.filter((one) => one.model === model)) {
    const setting = Object.fromEntries(Object.entries(probe).filter(([name]) => !OF_LAYER.includes(name)));
    const key = JSON.stringify(setting);
    if (!found.has(key)) found.set(key, { setting, members: [] });
    found.get(key).members.push(probe);
  }
  const usual = { content: "instance", style: "style" };
  const oddness = ({ setting: s, members }) =>
    1000 * !!s.control + 200 * (s.token !== "cls") + 100 * (s.split !== (usual[s.label] ?? "rows")) +
    (s.dim !== 256) + (s.seed !== 42) + !!s.final_norm + !!s.recipe?.tuned - members.length;
  const sorted = [...found.values()].sort((a, b) => oddness(a) - oddness(b));
  const words = differences(sorted.map((family) => family.setting), ["label", "dim", "split", "n_train", "control"]);
  return sorted.map(({ setting, members }, n) => {
    const { label, dim, split, control } = setting;
    const name = [control && `control (${control})`, label, `${dim}-D`, `${split} split`, ...words[n]];
    return { setting, members, name: name.filter(Boolean).join(", ") };
  });
}

async function describeQuery(stored, signal) {
  if (stored) {
    const { row, labels } = await stored;
    const facts = Object.entries(labels).flatMap(([name, value]) => [
      element("dt", {}, name),
      element("dd", {}, String(value ?? "–")),
    ]);
    return [thumbnail(row, signal), element("div", {}, element("h2", {}, `Row ${row}`), element("dl", {}, facts))];
  }
  if (!file) return state("Pick a picture under Browse, or drop an image anywhere on this page.");
  const note = "A new image has no labels to mark matches by. It is not kept, and is not part of a shared link.";
  return [framed(file), element("div", {}, element("h2", {}, file.name), element("p", { class: "note" }, note))];
}

async function neighbours(store, stored, asked, match, signal) {
  if (!stored && file.size > store.limits.upload_bytes) {
    throw new Error(`The image is over the limit of ${store.limits.upload_bytes / 2 ** 20} MiB.`);
  }
  const query = await stored;
  const found = await (query
    ? api("neighbours", { ...asked, row: query.row }, { signal })
    : api("neighbours/image", asked, { signal, method: "POST", body: file }));
  if (!found.neighbours.length) return state("No other row with features passes the filter.");
  const own = query?.labels[match];
  const verdict = (row) => (own == null ? null : row.labels[match] === own ? "right" : "wrong");
  const right = found.neighbours.filter((row) => verdict(row) === "right").length;
  const digits = found.neighbours[0].score > 0.999 ? 6 : 3;
  const cards = found.neighbours.map((row) => card(row, [row.labels[match], row.score.toFixed(digits)], signal, verdict(row)));
  const held = found.query_held_out ? "Query held out from training." : "Query not held out: matches may flatter.";
  return [
    query && element("p", { class: "tally", role: "status" }, own == null ? `This row has no ${match}.` : `${right} of ${cards.length} right`),
    element("p", { class: "note" }, `Layer ${found.layer}; cosine, among ${found.n_gallery.toLocaleString("en")} rows.`),
    query && element("p", { class: "note held" }, found.query_held_out != null && held),
    element("ol", { class: "cards" }, cards),
  ];
}

export async function showNeighbours(store, model, arrived) {
  const now = view();
  const { layers = [], tokens = {} } = store.models[model] ?? {};
  const layer = now.layer ?? layers.at(-1);
  const k = now.k ?? "12";
  Object.assign($("layer"), { max: layers.length - 1, disabled: layers.length < 2 });
  $("layer").value = layers.indexOf(Number(layer));
  $("layer-shown").value = $("layer").ariaValueText = layer ?? "";
  $("layer").oninput = (event) => go({ layer: layers[event.target.value] }, true);
  $("k").onchange = (event) => go({ k: event.target.value });
  offer($("k"), [...new Set(["12", "24", "48", "96", k])].map((n) => [n]), k);

  const stored = now.row && api(`rows/${encodeURIComponent(now.row)}`);
  const sought = now.row || file;
  if (arrived || described !== sought) {
    fill($("query"), (signal) => describeQuery(stored, signal));
    for (const { body } of panels) body.replaceChildren();
  }
  described = sought;
  $("panels").hidden = $("layer").closest(".controls").hidden = !sought;
  const turn = ++drawing;
  const exists = await Promise.resolve(stored).then(() => true, (error) => !error.status);
  if (turn !== drawing) return;
  if (!sought || !exists) return void ($("panels").hidden = $("layer").closest(".controls").hidden = true);

  if (arrived || !probes) probes = api("probes");
  const listed = await probes.catch((error) => ((probes = null), error));
  if (turn !== drawing) return;
  const all = listed instanceof Error ? [] : families(listed, model);
  const real = all.filter((family) => !family.setting.control);
  const labels = mainLabels(store);
  const token = "cls" in tokens ? "cls" : Object.keys(tokens)[0];
  const others = [...new Set(real.map((family) => family.setting.label))].filter((name) => !["content", "style"].includes(name));
  const probed = ["content", "style"].map((name) => (name in store.labels ? name : others.shift() ?? name));

  panels.forEach(({ title, match, probe, body }, number) => {
    const named = now[`probe${number}`];
    const family = named
      ? all.find(({ members }) => members.some(({ id }) => id === named))
      : real.find(({ setting }) => setting.label === probed[number - 1]);
    const label = family?.setting.label ?? probed[number - 1];
    const by = [now[`match${number}`], label, labels[0]].find((name) => labels.includes(name));
    const kind = family?.setting.control ? "control" : "probe";
    title.textContent = number ? `${label[0].toUpperCase()}${label.slice(1)} ${kind}` : `Raw ${token === "cls" ? "CLS" : token}`;
    offer(match, labels.map((name) => [name]), by);
    offer(probe, all.map(({ members, name }) => [members[0].id, name]), family?.members[0].id);
    const member = family?.members.find((one) => one.layer === Number(layer));
    const asked = { k, where: now.among, ...(number ? { probe: member?.id } : { model, layer, token }) };
    fill(body, async (signal) => {
      if (!number || member) return neighbours(store, stored, asked, by, signal);
      if (listed instanceof Error) throw listed;
      if (family) return state(`This probe was not trained at layer ${layer}. It has: ${family.members.map((one) => one.layer).sort((a, b) => a - b).join(", ")}.`);
      if (named) return state("The probe in this link is gone, or stale. Choose another.");
      return state(label in store.labels ? `No current ${label} probe. Train one with “featstore probe”.` : `The store has no ${label} label to probe.`);
    }, stored ? "Searching…" : "Running the model…");
  });
}
