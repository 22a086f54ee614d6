// Runs the JavaScript client for javascript.py: a JSON command on each line in, and its answer out.

import { createInterface } from "node:readline";
import { Client } from "../../services/recurra/web/static/recurra.js";

const AsyncFunction = (async () => {}).constructor;
const scope = {
  Client,
  bytes: (base64) => Buffer.from(base64, "base64"),
  /** Open a stream whose finals collect in `finals`, and whose `ended` gives its error, if any. */
  reading(stream) {
    stream.finals = [];
    stream.ended = (async () => {
      for await (const update of stream) stream.finals.push(...update.final);
    })().catch(({ code, message }) => ({ code, message }));
    return stream;
  },
  async until(condition) {
    while (!condition()) await new Promise((resolve) => setTimeout(resolve, 5));
  },
};
Object.assign(globalThis, scope);

for await (const line of createInterface({ input: process.stdin })) {
  const { code, given } = JSON.parse(line);
  const answer = await new AsyncFunction(...Object.keys(given), code)(...Object.values(given)).then(
    (value) => ({ value }),
    (error) => ({ error: { code: error.code, message: error.code ? error.message : error.stack } }),
  );
  console.log(JSON.stringify(answer));
}
