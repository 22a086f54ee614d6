// The lists of models and jobs, which follow the services.

import { showCurves } from "./curves.js";
import { ask, byId, make, short } from "./dom.js";
import { tryModel } from "./trying.js";

const chosen = { models: null, jobs: null };

// Shows `entries` as buttons. Those that are there are reused, so that focus and clicks survive.
function showList(id, entries, choose) {
  const list = byId(id);
  while (list.children.length > entries.length) list.lastChild.remove();
  entries.forEach(({ key, value, parts }, index) => {
    const button = (list.children[index] ?? list.appendChild(make("li", {}, make("button")))).firstChild;
    const shown = JSON.stringify(value);
    if (button.shown !== shown) button.replaceChildren(...parts);
    button.shown = shown;
    button.ariaPressed = key === chosen[id];
    button.onclick = () => {
      chosen[id] = key;
      showList(id, entries, choose);
      choose(value);
    };
  });
  if (chosen[id] === null) list.querySelector("button")?.click();
}

function modelEntry(model) {
  const key = `${model.name}@${model.version}`;
  const facts = [model.task, model.live && "live", model.precision].filter(Boolean).join(" · ");
  const scores = Object.entries(model.scores).sort().map(([name, value]) => `${name}\u00a0${short(value)}`);
  const parts = [
    make("span", {}, make("b", {}, key), make("small", {}, facts)),
    make("small", {}, scores.join(", ")),
    make("small", { className: "problem" }, model.problem),
  ];
  return { key, value: model, parts };
}

function jobEntry(job) {
  const parts = [
    make("span", {}, make("b", {}, `${job.id} ${job.name}`), make("small", {}, `${job.task} · ${job.state}`)),
    job.state === "running" ? make("progress", { value: job.done }) : make("small", {}, job.model),
    make("small", { className: "problem" }, job.error),
  ];
  return { key: job.id, value: job, parts };
}

async function watch(job) {
  const curves = await ask(`api/jobs/${job}/curves`);
  if (job === chosen.jobs) showCurves(job, curves);
}

async function refreshModels() {
  const models = await ask("api/models");
  models.sort((a, b) => a.name.localeCompare(b.name) || b.version - a.version);
  showList("models", models.map(modelEntry), tryModel);
  return models.length ? "" : "The store has no models yet.";
}

async function refreshJobs() {
  const jobs = (await ask("api/jobs")).reverse();
  showList("jobs", jobs.map(jobEntry), (job) => watch(job.id));
  if (chosen.jobs !== null) await watch(chosen.jobs);
  return jobs.length ? "" : "The trainer has had no jobs yet.";
}

async function follow(refresh, note, everyMs) {
  if (!document.hidden) note.textContent = await refresh().catch((error) => error.message);
  setTimeout(follow, everyMs, refresh, note, everyMs);
}

follow(refreshModels, byId("models-note"), 3000);
follow(refreshJobs, byId("jobs-note"), 1000);
