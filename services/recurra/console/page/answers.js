// Showing the objects that a model answers with, which are those of `recurra predict --json`.

import { make } from "./dom.js";

const [SHOWN_CLASSES, SHOWN_DEPTH] = [10, 40];

function token({ text, label, score, boundary }) {
  const chip = make("span", { className: "token", title: score }, make("span", {}, text), make("small", {}, label));
  const kind = label.replace(/^[A-Z]-/, "");
  chip.style.setProperty("--hue", [...kind].reduce((hue, letter) => (hue * 31 + letter.codePointAt(0) * 67) % 360, 0));
  chip.classList.toggle("plain", label === "O");
  return boundary === "sentence" ? [make("div"), chip] : [chip];
}

function share([label, value]) {
  const percent = make("small", {}, `${(100 * value).toFixed(1)}%`);
  return make("div", { className: "share" }, label, make("meter", { value }), percent);
}

// Each node is a box around its children. Those too deep to read share their ancestor's.
function nested(nodes) {
  const open = [{ end: Infinity, box: make("div", { className: "tree" }) }];
  for (const node of nodes) {
    while (open.at(-1).end <= node.start) open.pop();
    const [chip] = token(node);
    open.at(-1).box.append(chip);
    if (!node.text && open.length < SHOWN_DEPTH) open.push({ end: node.end, box: chip.firstChild });
  }
  return open[0].box;
}

export function nodesOf(answer) {
  if (answer.probabilities) {
    const shares = Object.entries(answer.probabilities).sort((a, b) => b[1] - a[1]).slice(0, SHOWN_CLASSES).map(share);
    return answer.tokens ? [nested(answer.tokens), ...shares] : shares;
  }
  if (answer.tokens) return answer.tokens.flatMap(token);
  if (answer.utterances) return answer.utterances.map(({ text }) => make("div", {}, text));
  return [answer.text ?? make("code", {}, JSON.stringify(answer.values ?? answer))];
}
