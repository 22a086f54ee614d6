// A forecaster's answer: each target's history, forecast and interval.

import { chart } from "./chart.js";
import { make } from "./dom.js";
import { short } from "./format.js";

const MIN_SHOWN_ROWS = 48;
const SHOWN_HORIZONS = 4; // of history, so that a long one does not squeeze the forecast
const PARTS = ["forecast", "low", "high"];

const rowCount = (count) => `${short(count)} ${count === 1 ? "row" : "rows"}`;

/** Returns nested lists as rows of `width` values. */
function rowsOf(lists, width) {
  const values = lists.flat(Infinity);
  return Array.from({ length: values.length / width }, (_, row) => values.slice(row * width, (row + 1) * width));
}

function legend(coverage, isSimulation) {
  const names = {
    history: isSimulation ? "Observed" : "History",
    forecast: isSimulation ? "Simulated" : "Forecast",
    interval: `${short(100 * coverage)}% interval`,
  };
  const keys = Object.entries(names).map(([className, text]) => make("span", { className }, text));
  return make("p", { className: "legend" }, ...keys);
}

/**
 * Returns a legend and a chart for each target. `input` is the series as the server read it: a
 * forecast follows its `history`, and a simulation has an estimate for each row of its `values`.
 */
export function forecastCharts(answer, input, { columns, targets, coverage }) {
  const isSimulation = !input.history;
  const [forecast, low, high] = PARTS.map((part) => rowsOf(answer.values[part], targets.length));
  const given = rowsOf(input.history ?? input.values, columns.length);
  const history = isSimulation ? given : given.slice(-Math.max(MIN_SHOWN_ROWS, SHOWN_HORIZONS * forecast.length));
  const firstX = isSimulation ? 1 : 1 - history.length; // a forecast's first row is at 1
  const ends = isSimulation
    ? [[1, "row 1"], [forecast.length, short(forecast.length)]]
    : [[firstX, `${rowCount(history.length - 1)} back`], [forecast.length, `${rowCount(forecast.length)} ahead`]];

  const charts = targets.map((title, target) => {
    const observed = history.map((row, at) => [firstX + at, row[target]]);
    const joint = isSimulation ? [] : observed.slice(-1).filter(([, y]) => y !== null);
    const points = (rows) => [...joint, ...rows.map((row, at) => [1 + at, row[target]])];
    const [next, from, to] = [forecast, low, high].map((rows) => short(rows[0][target]));
    return chart({
      title,
      note: isSimulation ? "" : `next ${next} (${from} to ${to})`,
      shapes: [
        { name: "interval", points: [...points(low), ...points(high).reverse()], closed: true },
        { name: "history", points: observed },
        { name: "forecast", points: points(forecast) },
      ],
      ends,
    });
  });
  return [legend(coverage, isSimulation), make("div", { className: "charts" }, ...charts)];
}
