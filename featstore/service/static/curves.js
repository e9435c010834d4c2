// Saved scores over layers: a chart for each question, and a line for each setting.

import { $, api, differences, element, fill, go, state, view } from "./page.js";

const COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00"];
const DASHES = [null, "9 3", "9 3 2 3"];
const METRICS = { recall_at_1: ["Recall@1", "chance"], map: ["mAP", "chance_map"] };
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [440, 250, 46, 12, 10, 36];

function lines(curves, metric) {
  const rank = ({ setting }) => (setting.dim == null ? 0 : setting.control ? 2 : 1);
  const sorted = curves.toSorted((a, b) => rank(a) - rank(b) || b.setting.dim - a.setting.dim);
  const raw = sorted.filter((curve) => !rank(curve)).length;
  const words = differences(sorted.slice(raw).map((curve) => curve.setting), ["dim", "probe_label", "probe_store", "control"]);
  return sorted.map(({ setting, points }, number) => {
    const n = number - raw;
    const kind = setting.control ? `control (${setting.control})` : `${setting.probe_label} probe`;
    return {
      name: setting.dim == null ? "raw" : [kind, setting.probe_store && `from ${setting.probe_store}`, `${setting.dim}-D`, ...words[n]].filter(Boolean).join(", "),
      stroke: n < 0 ? "currentColor" : COLOURS[n % COLOURS.length],
      dash: setting.control ? "2 4" : DASHES[Math.floor(Math.max(n, 0) / COLOURS.length) % DASHES.length],
      points: points.filter((point) => point[metric] != null),
    };
  }).filter((line) => line.points.length);
}

const stroked = ({ stroke, dash }) => ({ stroke, "stroke-dasharray": dash, "stroke-width": 2, fill: "none" });

function plot(drawn, chance, layers, metric, title) {
  const span = layers.at(-1) - layers[0];
  const x = (layer) => LEFT + 8 + (span ? (layer - layers[0]) / span : 0.5) * (WIDTH - LEFT - RIGHT - 16);
  const y = (value) => TOP + (1 - value) * (HEIGHT - TOP - BOTTOM);
  const path = (points, field) => points.map((point) => `${x(point.layer)},${y(point[field])}`).join(" ");
  const text = (words, x, y, more) => element("svg:text", { x, y, "text-anchor": "middle", ...more }, String(words));
  const level = (value, more) => element("svg:line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value), ...more });
  const marks = drawn.flatMap((line) => {
    const bounded = line.points.filter((point) => point[`${metric}_low`] != null);
    const band = `${path(bounded, `${metric}_low`)} ${path(bounded.toReversed(), `${metric}_high`)}`;
    return [
      element("svg:polygon", { points: band, fill: line.stroke, stroke: line.stroke, opacity: bounded.length > 1 ? 0.12 : 0.6 }),
      element("svg:polyline", { points: path(line.points, metric), ...stroked(line) }),
      ...line.points.map((point) =>
        element("svg:circle", { cx: x(point.layer), cy: y(point[metric]), r: 3, fill: line.stroke },
          element("svg:title", {}, `${line.name}, layer ${point.layer}: ${point[metric].toFixed(4)}`))),
    ];
  });
  return element(
    "svg:svg",
    { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${METRICS[metric][0]} by layer: ${title}` },
    [0, 0.25, 0.5, 0.75, 1].flatMap((value) => [level(value, { class: "grid" }), text(value.toFixed(2), LEFT - 16, y(value) + 4)]),
    layers.filter((_, n) => n % Math.ceil(layers.length / 16) === 0).map((layer) => text(layer, x(layer), HEIGHT - BOTTOM + 15)),
    text("layer", (LEFT + WIDTH - RIGHT) / 2, HEIGHT - 4),
    text(METRICS[metric][0], -y(0.5), 10, { transform: "rotate(-90)" }),
    chance.value != null && level(chance.value, stroked(chance)),
    marks,
  );
}

function numbers(drawn, layers, metric) {
  const cell = (line, layer) => line.points.find((point) => point.layer === layer)?.[metric].toFixed(4) ?? "";
  const head = element("tr", {}, ["layer", ...drawn.map((line) => line.name)].map((name) => element("th", { scope: "col" }, name)));
  const rows = layers.map((layer) =>
    element("tr", {}, element("th", { scope: "row" }, String(layer)), drawn.map((line) => element("td", {}, cell(line, layer)))));
  return element("details", {}, element("summary", {}, "Numbers"), element("table", {}, head, rows));
}

function chart({ question: q, curves }, stored, metric) {
  const drawn = lines(curves, metric);
  if (!drawn.length) return null;
  const title = `${q.label}, ${q.split ? `held-out rows of the ${q.split} split` : "no split"}`;
  const facts = [
    q.token, q.final_norm && "after the final norm", q.seed != null && `seed ${q.seed}`,
    q.query && `queries: ${q.query}`, q.gallery && `gallery: ${q.gallery}`,
    q.exclude_same && `skipping the same ${q.exclude_same}`, q.by && `${q.by} = ${q.group ?? "missing"}`,
    `${q.n_queries.toLocaleString("en")} ${q.sample ? "sampled " : ""}queries among ${q.n_gallery.toLocaleString("en")} rows`,
  ];
  const value = drawn[0].points[0][METRICS[metric][1]];
  const chance = { name: `chance, ${value?.toFixed(3) ?? "unknown"}`, stroke: "#888", dash: "5 4", value };
  const key = (line) =>
    element("li", {}, element("svg:svg", { width: 28, height: 8 }, element("svg:line", { x2: 28, y1: 4, y2: 4, ...stroked(line) })), line.name);
  const banded = drawn.some((line) => line.points.some((point) => point[`${metric}_low`] != null));
  return element(
    "figure",
    { class: "panel" },
    element("h2", {}, title),
    element("p", { class: "note" }, [...facts, banded && "shaded: 95% intervals"].filter(Boolean).join(" · ")),
    plot(drawn, chance, stored, metric, title),
    element("ul", { class: "legend" }, [...drawn, chance].map(key)),
    numbers(drawn, stored, metric),
  );
}

export function showCurves(store, model) {
  const metric = view().metric === "map" ? "map" : "recall_at_1";
  $("metric").value = metric;
  $("metric").onchange = (event) => go({ metric: event.target.value });
  fill($("curves"), async (signal) => {
    const asked = (await api("curves", {}, { signal })).filter(({ question }) => question.model === model);
    const side = ({ question: q }) => 2 * !!q.by + !q.split;
    const layers = store.models[model]?.layers;
    const charts = asked.sort((a, b) => side(a) - side(b)).map((one) => chart(one, layers, metric)).filter(Boolean);
    if (!charts.length) return state("No current scores are saved for this model. Run “featstore probe” or “featstore evaluate”.");
    return element("div", { class: "charts" }, charts);
  });
}
