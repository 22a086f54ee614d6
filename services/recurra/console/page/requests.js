// The ways to run a model. Each is the work of one attempt of `run`.

import { renderer } from "./answers.js";
import { client, readSeries } from "./api.js";
import { make } from "./dom.js";

const SHOWN_SERIES = 12;

/** Sends one model's inputs, and shows their answers. */
export class Requests {
  #reference;
  #render;

  constructor(model) {
    this.#reference = `${model.name}@${model.version}`;
    this.#render = renderer(model);
  }

  /** Answers a whole input. */
  async predict(attempt, input, contentType) {
    const { results } = await client.predict(this.#reference, input, { contentType, signal: attempt.signal });
    attempt.show(results.flatMap((result) => this.#render(result)));
  }

  /** Answers each series of a CSV text or file. */
  async predictTable(attempt, table) {
    const { signal } = attempt;
    const series = await readSeries(this.#reference, table, signal);
    const { results } = await client.predict(this.#reference, table, { contentType: "text/csv", signal });
    const heading = (at) => (results.length > 1 ? [make("h3", {}, `Series ${at + 1} of ${results.length}`)] : []);
    const shown = results.slice(0, SHOWN_SERIES).flatMap((result, at) => [...heading(at), ...this.#render(result, series[at])]);
    const rest = results.length > SHOWN_SERIES ? `Only the first ${SHOWN_SERIES} are shown.` : "";
    attempt.show(shown.length ? [...shown, make("p", { className: "note" }, rest)] : []);
  }

  /** Opens a stream, which ends with the attempt. */
  open(attempt, options) {
    const stream = client.open(this.#reference, options);
    attempt.signal.addEventListener("abort", () => stream.cancel());
    return stream;
  }

  /**
   * Shows a stream's updates until it ends, after any `prompt`. If it `isEdited` as it runs, its
   * answer is current only while all of its input is answered.
   */
  async follow(attempt, stream, { prompt = "", status, isEdited = false } = {}) {
    const finals = make("span");
    const nodesOf = (results) => results.flatMap((result) => this.#render(result));
    for await (const update of stream) {
      for (const node of nodesOf(update.final)) finals.append(node);
      const partial = make("span", { className: "provisional" }, ...nodesOf(update.provisional));
      const isEmpty = !finals.hasChildNodes() && !partial.hasChildNodes();
      const nodes = [...(prompt ? [make("b", {}, prompt)] : []), finals, partial];
      attempt.show(isEmpty ? [] : nodes, !(isEdited && stream.pending));
      attempt.wait({ status });
    }
  }
}
