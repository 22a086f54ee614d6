// A job's curves, against its epochs.

import { chart } from "./chart.js";
import { capitalised, scoreName, short } from "./format.js";

/** Returns a chart for each curve. Their points are `[fraction of the job done, value]`. */
export function curveCharts(job, curves) {
  const titles = {
    loss: "loss",
    score: `dev ${job.metric ? scoreName(job.metric) : "score"}`,
    gradient_norm: "gradient norm",
  };
  const done = Math.max(0, ...Object.values(curves).map((points) => points.at(-1)?.[0] ?? 0));
  const end = job.epochs ? [job.epoch / job.epochs, `epoch ${job.epoch}`] : [done, `${Math.ceil(100 * done)}%`];
  return Object.entries(titles).map(([name, title]) => {
    const points = curves[name] ?? [];
    const figure = chart({
      title: capitalised(title),
      note: points.length ? short(points.at(-1)[1]) : "",
      shapes: [{ name: "curve", points }],
      ends: [[0, "0"], [Math.max(done, end[0]), end[1]]],
    });
    return Object.assign(figure, { id: `curve-${name}` });
  });
}
