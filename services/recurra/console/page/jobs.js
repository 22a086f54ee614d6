// The list of training jobs, and the progress of the chosen one.

import { getCurves, isOutage, listJobs } from "./api.js";
import { curveCharts } from "./curves.js";
import { byId, command, fact, fill, make, showList } from "./dom.js";
import { capitalised, duration, scoreName, scoreValue } from "./format.js";

let jobs = []; // newest first
let chosenId = null;

function entry(job) {
  const parts = [make("b", {}, `${job.id} ${job.name}`), " ", make("small", {}, `${job.task} · ${job.state}`)];
  if (job.state === "running") parts.push(make("progress", { value: job.done, ariaLabel: "Done" }));
  return { key: job.id, parts };
}

function progress(job) {
  return [
    fact("State", job.state),
    job.epochs && fact("Epoch", `${job.epoch} of ${job.epochs}`),
    job.remaining_s && fact("Time left", `up to ${duration(job.remaining_s)}`),
    job.metric && fact(capitalised(`dev ${scoreName(job.metric)}`), scoreValue(job.metric, job.score)),
    job.model && fact("Published", job.model),
  ].filter(Boolean);
}

async function show() {
  showList(byId("jobs"), jobs.map(entry), chosenId, choose);
  const job = jobs.find(({ id }) => id === chosenId);
  byId("job").hidden = !job;
  if (!job) return;
  const title = `${job.id} ${job.name}`;
  if (byId("watching").textContent !== title) fill(byId("curves"));
  fill(byId("watching"), title);
  fill(byId("progress"), ...progress(job));
  fill(byId("job-error"), job.error);
  const curves = await getCurves(job.id);
  if (job.id === chosenId) fill(byId("curves"), ...(Object.keys(curves).length ? curveCharts(job, curves) : []));
}

function choose(id) {
  chosenId = id;
  show().catch(report);
}

/** Says why the jobs are unknown, and dims what was last known of them. */
function report(error) {
  const advice = ["No trainer answers. Start one with", command("recurra trainer")];
  fill(byId("jobs-note"), ...(isOutage(error) ? advice : [error.message]));
  dim(true);
}

function dim(isStale) {
  for (const id of ["jobs", "job"]) byId(id).classList.toggle("stale", isStale);
}

export async function refreshJobs() {
  try {
    const newestId = jobs[0]?.id;
    const listed = await listJobs();
    jobs = listed.jobs.reverse();
    if (jobs[0]?.id !== newestId) chosenId = jobs[0]?.id;
    await show();
    const submit = command(`recurra train tag --train FILE --name NAME --server ${listed.trainer}`);
    fill(byId("jobs-note"), ...(jobs.length ? [] : ["There are no jobs yet. Submit one with", submit]));
    dim(false);
  } catch (error) {
    report(error);
  }
}
