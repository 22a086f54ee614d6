// Showing a model's results, which are the objects of `recurra predict --json`, by their kind.

import { fact, make } from "./dom.js";
import { forecastCharts } from "./forecast.js";
import { short } from "./format.js";

const SHOWN_CLASSES = 10;
const SHOWN_DEPTH = 40;
const GOLDEN_ANGLE = 137.508; // degrees; any number of hues this far apart are spread evenly
const LIGHTNESS = ["72%", "56%", "86%"]; // labels of nearly one hue differ in this

/** Returns a function that gives each label's element a colour of its own. B-X and I-X share one. */
function painter(labels) {
  const places = new Map();
  function placeOf(label) {
    const type = label.replace(/^[BIESLU]-/, "");
    if (!places.has(type)) places.set(type, places.size);
    return places.get(type);
  }
  labels.forEach(placeOf);
  return (element, label) => {
    const place = placeOf(label);
    const colour = `oklch(${LIGHTNESS[place % LIGHTNESS.length]} 0.17 ${(250 + place * GOLDEN_ANGLE) % 360})`;
    element.style.setProperty("--colour", colour);
    return element;
  };
}

function chip({ text, label, score }, paint) {
  const properties = { className: label === "O" ? "token plain" : "token", title: `Probability ${score}` };
  return paint(make("span", properties, make("span", {}, text), make("small", {}, label)), label);
}

/** Draws each node as a box around its children. Those too deep to read share their ancestor's. */
function tree(nodes, paint) {
  const open = [{ end: Infinity, box: make("div", { className: "tree", tabIndex: 0 }) }];
  for (const node of nodes) {
    while (open.at(-1).end <= node.start) open.pop();
    const box = chip(node, paint);
    open.at(-1).box.append(box);
    if (!node.text && open.length < SHOWN_DEPTH) open.push({ end: node.end, box: box.firstChild });
  }
  return open[0].box;
}

function probability([label, value], paint) {
  const bar = make("span", { className: "bar" });
  bar.style.width = `${100 * value}%`;
  const percent = make("small", {}, `${(100 * value).toFixed(1)}%`);
  return paint(make("div", { className: "probability" }, make("span", {}, label), bar, percent), label);
}

const listed = (value) => {
  if (Array.isArray(value)) return `[${value.map(listed).join(", ")}]`;
  return typeof value === "number" && !Number.isInteger(value) ? short(value).replaceAll(",", "") : String(value);
};

// Each returns the nodes for one result, and none if it is empty.
const BY_RESULT_KIND = {
  tokens: ({ tokens }, { paint }) =>
    tokens.flatMap((token) => [...(token.boundary === "sentence" ? [make("div")] : []), chip(token, paint)]),

  passages: ({ text }) => (text ? [text] : []),

  utterances: ({ text, utterances = [{ text }] }) =>
    utterances.filter((one) => one.text).map((one) => make("div", {}, one.text)),

  verdicts({ probabilities, tokens }, { paint }) {
    const likeliest = Object.entries(probabilities).sort((a, b) => b[1] - a[1]).slice(0, SHOWN_CLASSES);
    return [...(tokens ? [tree(tokens, paint)] : []), ...likeliest.map((entry) => probability(entry, paint))];
  },

  tensors(result, { usage, input }) {
    const outputs = Object.entries(result.values);
    if (!outputs.length) return [];
    if (usage.targets.length) return forecastCharts(result, input, usage);
    return [make("dl", { className: "tensors" }, ...outputs.map(([name, value]) => fact(name, listed(value))))];
  },
};

/** Returns a function from one of the model's results, and for a table its input, to nodes. */
export function renderer({ result_kind, labels, usage }) {
  const paint = painter(labels);
  const render = BY_RESULT_KIND[result_kind] ?? ((result) => [make("code", {}, JSON.stringify(result))]);
  return (result, input) => render(result, { paint, usage, input });
}
