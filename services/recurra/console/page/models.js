// The list of models, and what is known of the chosen one.

import { byId, command, fact, fill, make, showList } from "./dom.js";
import { capitalised, isCount, scoreName, scoreValue, short } from "./format.js";
import { showControls } from "./controls.js";
import { isOutage, listModels } from "./api.js";

let versionsByName = new Map(); // each one's versions, newest first
let chosenName = null;
let pinnedVersion = null; // null follows the live version
let shown = null; // identifies the model whose controls are on the page

const usualVersion = (versions) => versions.find(({ live }) => live) ?? versions[0];

function entry([name, versions]) {
  const { task, metric, scores, problem } = usualVersion(versions);
  const score = metric && `${scoreName(metric)} ${scoreValue(metric, scores[metric])}`;
  const note = problem
    ? make("small", { className: "problem" }, "has a problem")
    : make("small", {}, [task, score].filter(Boolean).join(" · "));
  return { key: name, parts: [make("b", {}, name), " ", note] };
}

function about({ usage, scores, metric, credit, license }) {
  const keys = Object.keys(scores).sort((a, b) => (b === metric) - (a === metric) || a.localeCompare(b));
  const sizes = keys.filter(isCount).map((key) => `, on ${short(scores[key])} ${key}`);
  const facts = keys.filter((key) => !isCount(key)).map((key) => fact(capitalised(scoreName(key)), scoreValue(key, scores[key])));
  const limits = usage.limits.map((limit) => make("li", {}, limit));
  return [
    ...(limits.length ? [make("h3", {}, "Limits"), make("ul", { id: "limits" }, ...limits)] : []),
    ...(facts.length ? [make("h3", {}, "Dev scores", ...sizes), make("dl", { id: "scores", className: "facts" }, ...facts)] : []),
    make("p", { id: "credit", className: "note" }, [credit, license && `Licence: ${license}`].filter(Boolean).join(" ")),
  ];
}

function show() {
  if (!versionsByName.has(chosenName)) [chosenName, pinnedVersion] = [versionsByName.keys().next().value, null];
  showList(byId("models"), [...versionsByName].map(entry), chosenName, choose);
  const versions = versionsByName.get(chosenName);
  byId("model").hidden = !versions;
  if (!versions) return;

  const model = versions.find(({ version }) => version === pinnedVersion) ?? usualVersion(versions);
  const option = ({ version, live }) => make("option", { value: version }, `version ${version}${live ? " (live)" : ""}`);
  fill(byId("versions"), ...versions.map(option));
  byId("versions").value = model.version;
  fill(byId("trying"), model.name);
  fill(byId("summary"), [model.usage.summary, model.description].filter(Boolean).join(" "));
  fill(byId("model-problem"), model.problem); // an earlier version may be served all the same
  fill(byId("about"), ...about(model));
  const identity = JSON.stringify([model.name, model.version, model.problem, model.usage]);
  if (identity !== shown) showControls(model);
  shown = identity;
}

function choose(name) {
  [chosenName, pinnedVersion] = [name, null];
  show();
  byId("trying").scrollIntoView({ block: "nearest" });
}

byId("versions").onchange = ({ target }) => {
  pinnedVersion = Number(target.value);
  show();
};

export async function refreshModels() {
  const note = byId("models-note");
  try {
    const models = await listModels();
    models.sort((a, b) => a.name.localeCompare(b.name) || b.version - a.version);
    versionsByName = Map.groupBy(models, ({ name }) => name);
    show();
    fill(note, ...(models.length ? [] : ["The store has no models. Train one with", command("recurra train tag --train FILE --name NAME")]));
  } catch (error) {
    fill(note, ...(isOutage(error) ? ["The server does not answer. If it is not running, start it with", command("recurra serve")] : [error.message]));
  }
}
