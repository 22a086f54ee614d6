// Running an input, and keeping the answer area true: an answer is dim unless it is for the current input.

import { isOutage } from "./api.js";
import { byId, fill } from "./dom.js";

const HUNG_AFTER_MS = 4000;
const RETRY_AFTER_MS = 1000;
const WAITING = "Waiting for the server…";
const HUNG = "The server is not answering. Still waiting.";
const DOWN = "The server is not answering. This input will run again when it is back.";

let current = new AbortController(); // of the run whose answer is wanted

function say(status, problem = "") {
  fill(byId("status"), status);
  fill(byId("problem"), problem);
}

function dim(isStale) {
  byId("answer").classList.toggle("stale", isStale);
}

/** Abandons the current run, and dims its answer, since the input has changed. */
export function invalidate(status = "") {
  current.abort();
  dim(true);
  byId("answer").ariaBusy = false;
  say(byId("answer").hasChildNodes() ? status : "");
}

/** Abandons the current run, and removes its answer. */
export function clear() {
  byId("answer").replaceChildren();
  invalidate();
}

/** One attempt at an input, as the work that `run` is given sees it. */
class Attempt {
  #hungTimer;
  #problem;
  #hasAnswer = false;

  constructor(signal, problem) {
    this.signal = signal; // aborted once the answer is not wanted
    this.#problem = problem;
    signal.addEventListener("abort", () => clearTimeout(this.#hungTimer));
  }

  /** Notes that the server owes an answer. With `stale`, the input has changed too. */
  wait({ stale = false, status = WAITING } = {}) {
    if (this.signal.aborted) return;
    if (stale) dim(true);
    byId("answer").ariaBusy = true;
    say(status, this.#problem);
    this.#hungTimer ??= setTimeout(() => say(status, (this.#problem ||= HUNG)), HUNG_AFTER_MS);
  }

  /** Notes that the server has answered something, and shows `nodes`, which may lag behind the input. */
  show(nodes, isCurrent = true) {
    if (this.signal.aborted) return;
    clearTimeout(this.#hungTimer);
    [this.#hungTimer, this.#problem] = [undefined, ""];
    fill(byId("problem"));
    if (!nodes.length && !this.#hasAnswer) return; // the last answer stays in view, dim
    this.#hasAnswer = nodes.length > 0;
    byId("answer").replaceChildren(...nodes);
    if (isCurrent) dim(false);
  }

  /** Ends the attempt. `source` names the file that was its input, if any was. */
  finish(source) {
    if (!this.#hasAnswer) byId("answer").replaceChildren();
    dim(false);
    const subject = source ? `The answer for ${source}` : "The answer";
    say(this.#hasAnswer ? source && `${subject}:` : `${subject} is empty.`);
  }
}

/**
 * Runs `work(attempt)`, an async function, in place of any earlier run. While the server is down it
 * is tried again, unless it `cannotRepeat`, which is then the message to show.
 */
export async function run(work, { source = "", cannotRepeat = "" } = {}) {
  invalidate();
  const { signal } = (current = new AbortController());
  for (let problem = ""; !signal.aborted; problem = DOWN) {
    const ended = new AbortController();
    const attempt = new Attempt(AbortSignal.any([signal, ended.signal]), problem);
    attempt.wait({ stale: true });
    const error = await work(attempt).then(() => null, (thrown) => thrown);
    ended.abort();
    if (signal.aborted) return;
    if (error) dim(true);
    if (error && isOutage(error) && !cannotRepeat) {
      say(WAITING, DOWN);
      await new Promise((resolve) => setTimeout(resolve, RETRY_AFTER_MS));
      continue;
    }
    byId("answer").ariaBusy = false;
    if (error) say("", isOutage(error) ? cannotRepeat : error.message);
    else attempt.finish(source);
    return;
  }
}
