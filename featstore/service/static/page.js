// What every view shares: the URL's state, requests, and elements. Text is never parsed as HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const node = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4))
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

/** Give a select these [value, text] pairs. */
export function offer(select, pairs, chosen) {
  select.replaceChildren(...pairs.map(([value, text]) => new Option(text ?? value, value)));
  select.value = chosen ?? "";
  select.disabled = !pairs.length;
}

export const view = () => Object.fromEntries(new URLSearchParams(location.search));

function query(values) {
  return new URLSearchParams(Object.entries(values).filter(([, v]) => v != null && v !== ""));
}

export const address = (changes) => `?${query({ ...view(), ...changes })}`;

export function go(changes, replace = false) {
  history[replace ? "replaceState" : "pushState"](null, "", address(changes));
  dispatchEvent(new Event("popstate"));
}

/** A link that changes the view in place, and still opens in a new tab when asked to. */
export function follow(changes) {
  return (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
  };
}

export async function request(route, values = {}, options = {}) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token.replace(/[^!-~]/g, "?")}` } : {};
  let response;
  try {
    response = await fetch(`api/${route}?${query(values)}`, { ...options, headers });
  } catch (error) {
    throw options.signal?.aborted ? error : new Error("The server does not answer. Is it running?");
  }
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  const message = detail ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const api = async (...asked) => (await request(...asked)).json();

export const state = (text) => element("p", { class: "state" }, text);

export function failure(error, retry) {
  const again = element("button", { click: retry }, "Try again");
  return element("p", { class: "state error", role: "alert" }, error.message, again);
}

const loading = new WeakMap();

/** Fill a node with what `make` gives. A later call cancels an earlier, so answers never cross. */
export async function fill(node, make, waiting = "Loading…") {
  loading.get(node)?.abort();
  const control = new AbortController();
  loading.set(node, control);
  node.setAttribute("aria-busy", "true");
  if (!node.firstChild || node.querySelector(".state")) node.replaceChildren(state(waiting));
  let children;
  try {
    children = await make(control.signal);
  } catch (error) {
    children = failure(error, () => fill(node, make, waiting));
  }
  if (control.signal.aborted) return;
  node.replaceChildren(...[children].flat().filter(Boolean));
  node.setAttribute("aria-busy", "false");
}

export function framed(blob, frame = element("span", { class: "picture" })) {
  const src = URL.createObjectURL(blob);
  const load = () => URL.revokeObjectURL(src);
  const error = () => (load(), frame.replaceChildren("No preview"));
  frame.replaceChildren(element("img", { src, alt: "", load, error }));
  return frame;
}

/** Fetched, not linked, because an <img> cannot send the token. */
export function thumbnail(row, signal) {
  const frame = element("span", { class: "picture" });
  request(`rows/${row}/thumbnail`, { size: 256 }, { signal, priority: "low" })
    .then(async (response) => framed(await response.blob(), frame))
    .catch((error) => {
      if (signal.aborted) return;
      frame.title = error.message;
      frame.replaceChildren("No picture");
    });
  return frame;
}

export function card({ row, labels }, lines, signal, verdict) {
  const changes = { view: "neighbours", row };
  const title = Object.entries(labels).map(([name, value]) => `${name}: ${value ?? "–"}`);
  const link = element(
    "a",
    { class: `card ${verdict ?? ""}`, href: address(changes), click: follow(changes) },
    thumbnail(row, signal),
    verdict && element("span", { class: "mark" }, verdict === "right" ? "✓ right" : "✗ wrong"),
    lines.map((line) => element("span", { class: "text" }, String(line ?? "–"))),
  );
  link.title = title.join("\n");
  link.dataset.row = row;
  return element("li", {}, link);
}

/** The labels worth showing first. */
export function mainLabels(store) {
  const all = Object.keys(store.labels);
  const known = ["content", "style", "category"].filter((name) => all.includes(name));
  const shared = all.filter((name) => store.labels[name].classes < store.n_rows);
  return [...new Set([...known, ...shared, ...all.filter((name) => name !== "path"), "path"])];
}

/** For each of some settings, the words that tell it from the others. */
export function differences(settings, skipped = []) {
  const flat = settings.map(({ recipe, ...rest }) => ({ ...recipe, ...rest }));
  const varies = (name) => new Set(flat.map((one) => JSON.stringify(one[name] ?? null))).size > 1;
  return flat.map((one) =>
    Object.entries(one)
      .filter(([name, value]) => value != null && value !== false && !skipped.includes(name) && varies(name))
      .map(([name, value]) => name.replaceAll("_", " ") + (value === true ? "" : ` ${value}`)),
  );
}
