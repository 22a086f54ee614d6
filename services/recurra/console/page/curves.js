// A job's curves, against the part of its run that is over.

import { byId, draw, make, short } from "./dom.js";

const TITLES = { loss: "Loss", score: "Dev score", gradient_norm: "Gradient norm" };
const [LEFT, RIGHT, TOP, BOTTOM] = [40, 236, 8, 112];

function chart(name, points, end) {
  const values = points.map(([, value]) => value);
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const places = points.map(([done, value]) => [
    LEFT + (done / end) * (RIGHT - LEFT),
    BOTTOM - ((value - least) / (most - least || 1)) * (BOTTOM - TOP),
  ]);
  const label = (x, y, anchor, text) => draw("text", { x, y, "text-anchor": anchor }, text);
  const svg = draw(
    "svg",
    { viewBox: "0 0 240 128", role: "img", "aria-label": TITLES[name] },
    draw("path", { d: `M${LEFT} ${TOP}V${BOTTOM}H${RIGHT}` }),
    draw("polyline", { points: [...places.slice(0, 1), ...places].join(" ") }),
    label(LEFT, 125, "start", "0%"),
    label(RIGHT, 125, "end", `${Math.ceil(100 * end)}%`),
  );
  if (values.length) {
    svg.append(label(LEFT - 4, TOP + 4, "end", short(most)), label(LEFT - 4, BOTTOM, "end", short(least)));
  }
  const last = make("small", {}, values.length ? ` ${short(values.at(-1))}` : "");
  return make("figure", { id: `curve-${name}` }, make("figcaption", {}, TITLES[name], last), svg);
}

export function showCurves(job, curves) {
  byId("watching").textContent = `job ${job}`;
  const end = Math.max(0.01, ...Object.values(curves).map((points) => points.at(-1)[0]));
  byId("curves").replaceChildren(...Object.keys(TITLES).map((name) => chart(name, curves[name] ?? [], end)));
}
