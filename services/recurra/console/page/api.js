// The console's HTTP API: the public client, and the routes that only the console has.

import { Client, RecurraError } from "./v1/client.js";

const ROOT = new URL(".", location.href); // a proxy may serve the console under a path
const POLL_TIMEOUT_MS = 4000;

export const client = new Client(ROOT);

/** Whether an error means that a service is down, hung or full, and so may pass. */
export const isOutage = (error) => ["Unavailable", "TimedOut", "ServerFull"].includes(error.code) || error.name === "TimeoutError";

async function request(path, { signal = AbortSignal.timeout(POLL_TIMEOUT_MS), ...options } = {}) {
  let answer;
  try {
    answer = await (await fetch(new URL(path, ROOT), { signal, ...options })).json();
  } catch (error) {
    throw new RecurraError("Unavailable", error.message);
  }
  if (answer.error) throw new RecurraError(answer.error.code, answer.error.message);
  return answer;
}

export const listModels = () => client.models({ everyVersion: true, signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });

export const listJobs = () => request("v1/jobs");

export const getCurves = async (job) => (await request(`v1/jobs/${job}/curves`)).curves;

/** Returns the series in a CSV text or file, as the model reads them. */
export async function readSeries(model, body, signal) {
  const options = { method: "POST", headers: { "Content-Type": "text/csv" }, body, signal };
  return (await request(`v1/models/${encodeURIComponent(model)}/series`, options)).series;
}
