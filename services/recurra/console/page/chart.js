// A line chart in SVG. The plot stretches to fit, and its labels are HTML, so they keep their size.

import { draw, make } from "./dom.js";
import { short } from "./format.js";

const SIZE = 1000; // of the plot's own coordinates, both ways

/**
 * Returns a figure. Each of `shapes` is `{name, points}`, where `name` is its CSS class and a point
 * is `[x, y]`; a null `y` leaves a gap. A shape with `closed` is an area. `ends` are the two ends of
 * the x axis, each `[x, label]`.
 */
export function chart({ title, note = "", shapes, ends }) {
  const values = shapes.flatMap(({ points }) => points.map(([, y]) => y)).filter((y) => y !== null);
  const least = values.reduce((a, b) => Math.min(a, b), Infinity);
  const most = values.reduce((a, b) => Math.max(a, b), -Infinity);
  const [[left], [right]] = ends;
  const across = (x) => (x - left) / (right - left || 1);
  const down = (y) => (most > least ? (most - y) / (most - least) : 0.5);

  function path({ name, points, closed }) {
    const steps = points.map(([x, y], at) => {
      if (y === null) return "";
      const place = `${(SIZE * across(x)).toFixed(1)} ${(SIZE * down(y)).toFixed(1)}`;
      return at && points[at - 1][1] !== null ? `L${place}` : `M${place}h0`; // h0 makes a lone point a dot
    });
    return draw("path", { class: name, d: steps.join("") + (closed ? "Z" : "") });
  }

  const box = { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", role: "img", "aria-label": title };
  const range = values.length ? [most, least] : [];
  return make(
    "figure",
    { className: "chart" },
    make("figcaption", {}, make("b", {}, title), " ", make("small", {}, note)),
    make("div", { className: "y-axis" }, ...range.map((value) => make("span", {}, short(value)))),
    draw("svg", box, ...shapes.map(path)),
    make("div", { className: "x-axis" }, ...ends.map(([, text]) => make("span", {}, text))),
  );
}
