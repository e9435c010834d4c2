// The page: it draws whichever view the URL describes.

import { showCurves } from "./curves.js";
import { showNeighbours, upload } from "./neighbours.js";
import { $, address, api, card, element, failure, fill, follow, go, mainLabels, offer, state, view } from "./page.js";

const PAGE = 48;
const VALUES = 1000;
const VIEWS = { browse: showPictures, neighbours: showNeighbours, curves: showCurves };
let store, shown;

// A filter that finds a picture must not narrow its neighbours too, which would all look right.
const filterKey = () => (view().view === "neighbours" ? "among" : "where");
const pageNumber = () => Math.max(1, parseInt(view().page) || 1);

function showPictures() {
  const { where } = view();
  const offset = (pageNumber() - 1) * PAGE;
  $("previous").disabled = !offset;
  fill($("pictures"), async (signal) => {
    $("count").textContent = "";
    const { total, rows } = await api("labels", { where, offset, limit: PAGE }, { signal }).catch((error) => {
      if (!signal.aborted) $("next").disabled = true;
      throw error;
    });
    $("next").disabled = offset + PAGE >= total;
    if (!total) return state(where ? "No picture passes this filter." : "The store has no rows yet.");
    if (!rows.length) return state("This page is past the last picture.");
    const [first, last, all] = [offset + 1, offset + rows.length, total].map((n) => n.toLocaleString("en"));
    $("count").textContent = `${first}–${last} of ${all}. Pick one to see its neighbours, or drop an image here.`;
    const names = mainLabels(store).slice(0, 2);
    const cards = rows.map((row) => card(row, names.map((name) => row.labels[name]), signal));
    return element("ul", { class: "cards" }, cards);
  });
}

async function offerValues() {
  const label = $("filter-label").value;
  offer($("filter-value"), [["", "Loading…"]]);
  const found = await api(`labels/${encodeURIComponent(label)}`, { limit: VALUES }).catch(() => null);
  if (label !== $("filter-label").value) return;
  const name = /^[a-z_]\w*$/.test(label) && !["and", "or", "not", "in", "is"].includes(label) ? label : `\`${label}\``;
  const pairs = (found?.values ?? []).map(({ value, count }) => [`${name} == ${JSON.stringify(value)}`, `${value} (${count})`]);
  const any = !found ? "Unavailable" : found.total > VALUES ? `Any (first ${VALUES} listed)` : "Any";
  offer($("filter-value"), [["", any], ...pairs]);
  $("where").placeholder = pairs[0]?.[0] ?? "";
  showFilter();
}

function showFilter() {
  $("where").value = $("filter-value").value = view()[filterKey()] ?? "";
  $("where-title").textContent = filterKey() === "among" ? "Search among" : "Filter";
  if ($("filter-value").selectedIndex < 0) $("filter-value").value = "";
}

function draw() {
  if (!store) return;
  const now = view();
  const name = Object.hasOwn(VIEWS, now.view) ? now.view : "browse";
  const models = Object.keys(store.models);
  const model = now.model ?? models.find((one) => store.models[one].done) ?? models[0];
  offer($("model"), models.map((one) => [one]), model);
  showFilter();
  for (const other of Object.keys(VIEWS)) {
    $(other).hidden = other !== name;
    $(`to-${other}`).href = address({ view: other });
    $(`to-${other}`).ariaCurrent = other === name ? "page" : null;
  }
  $("model-control").hidden = name === "browse";
  $("metric-control").hidden = name !== "curves";
  $("filter").hidden = name === "curves";
  // The card that was picked is about to go, and the keyboard's place would go with it.
  if (document.activeElement.closest(".card")) $(name).focus();
  VIEWS[name](store, model, name !== shown);
  shown = name;
}

async function start() {
  $("page-state").replaceChildren(state("Opening the store…"));
  try {
    store = await api("store");
  } catch (error) {
    const refused = error.status === 401;
    $("sign-in").hidden = !refused;
    const wrong = sessionStorage.getItem("token") ? [state("That token was not accepted.")] : [];
    $("page-state").replaceChildren(...(refused ? wrong : [failure(error, start)]));
    if (refused) $("token").focus();
    return;
  }
  $("page-state").replaceChildren();
  [$("sign-in").hidden, $("controls").hidden] = [true, false];
  $("store-name").textContent = store.path;
  document.title = `${store.path} · featstore`;
  offer($("filter-label"), mainLabels(store).map((name) => [name]), mainLabels(store)[0]);
  offerValues();
  draw();
}

function submitted(form, act) {
  $(form).addEventListener("submit", (event) => (event.preventDefault(), act()));
}

const filter = (text) => go(filterKey() === "among" ? { among: text } : { where: text, page: null });
submitted("filter", () => filter($("where").value.trim()));
submitted("sign-in", () => (sessionStorage.setItem("token", $("token").value.trim()), start()));
for (const name of Object.keys(VIEWS)) $(`to-${name}`).onclick = follow({ view: name });
$("clear").onclick = () => filter(null);
$("filter-label").onchange = offerValues;
$("filter-value").onchange = (event) => filter(event.target.value);
$("model").onchange = (event) => go({ model: event.target.value, layer: null, probe1: null, probe2: null });
$("previous").onclick = () => go({ page: pageNumber() - 1 });
$("next").onclick = () => go({ page: pageNumber() + 1 });
$("file").onchange = (event) => (upload(event.target.files[0]), (event.target.value = ""));
addEventListener("dragover", (event) => (event.preventDefault(), document.body.classList.add("dropping")));
addEventListener("dragleave", () => document.body.classList.remove("dropping"));
addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dropping");
  upload(event.dataTransfer.files[0]);
});
addEventListener("popstate", draw);

// A token in the address is taken out of it, so that sharing a view does not share the token.
if (location.hash.startsWith("#token=")) {
  sessionStorage.setItem("token", location.hash.slice(7));
  history.replaceState(null, "", address({}));
}
start();
