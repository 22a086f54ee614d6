// A place to try the chosen model: by typing, by speaking, or from a file.

import { nodesOf } from "./answers.js";
import { ask, byId, make } from "./dom.js";

const PAUSE_MS = 700; // after which typed text counts as ended
const PIECE_BYTES = 2 ** 20;
let stop = () => {}; // ends whatever is being shown

const complain = (error) => (byId("problem").textContent = error.message);

// Opens a stream. The last answer stays in view until this one has something to show.
function open(opening, first = []) {
  stop();
  const url = new URL("api/stream", location.href.replace(/^http/, "ws"));
  const [socket, waiting] = [new WebSocket(url), [JSON.stringify(opening)]];
  const [finals, partial] = [make("span", {}, ...first), make("span", { className: "provisional" })];
  socket.onopen = () => waiting.forEach((message) => socket.send(message));
  socket.onerror = () => complain(new Error("The console cannot be reached."));
  socket.onmessage = ({ data }) => {
    const update = JSON.parse(data);
    if (update.error) return complain(new Error(update.error));
    finals.append(...update.final.flatMap(nodesOf));
    partial.replaceChildren(...update.provisional.flatMap(nodesOf));
    if (finals.textContent || partial.textContent) byId("answer").replaceChildren(finals, partial);
  };
  byId("problem").textContent = "";
  stop = () => {
    socket.onmessage = socket.onerror = null;
    socket.close();
  };
  const send = (message) => {
    if (socket.readyState === WebSocket.CONNECTING) waiting.push(message);
    if (socket.readyState === WebSocket.OPEN) socket.send(message);
  };
  return { send: (chunk) => chunk !== "" && send(chunk), end: () => send("") };
}

async function post(model, body) {
  stop();
  let wanted = true;
  stop = () => (wanted = false);
  byId("problem").textContent = "";
  byId("answer").replaceChildren();
  try {
    const answer = await ask(`api/predict?${new URLSearchParams({ model })}`, { method: "POST", body });
    if (wanted) byId("answer").replaceChildren(...nodesOf(answer));
  } catch (error) {
    if (wanted) complain(error);
  }
}

const textBox = (placeholder) => make("textarea", { rows: 3, placeholder, ariaLabel: "Input", dir: "auto" });

// What is typed at the end goes on down the same stream. Any other edit starts another.
function typing(model) {
  const box = textBox("Type here");
  let [stream, sent, timer] = [null, "", 0];
  box.oninput = () => {
    if (!stream || !box.value.startsWith(sent)) [stream, sent] = [open({ model }), ""];
    if (!box.value.trim()) byId("answer").replaceChildren();
    stream.send(box.value.slice(sent.length));
    sent = box.value;
    clearTimeout(timer);
    timer = setTimeout(() => {
      stream.end();
      stream = null;
    }, PAUSE_MS);
  };
  return [box];
}

function prompting(model) {
  const box = textBox("The start of a text");
  const temperature = make("input", { type: "number", min: 0, max: 100, step: 0.1, value: 0.8 });
  const write = () => {
    const decoding = { temperature: Number(temperature.value), seed: Math.floor(Math.random() * 2 ** 31) };
    const stream = open({ model, decoding }, [make("b", {}, box.value)]);
    stream.send(box.value);
    stream.end();
  };
  return [box, make("button", { onclick: write }, "Write"), make("label", {}, "Temperature", temperature)];
}

// Gives a function that ends the recording.
async function record(model) {
  const audio = { channelCount: 1, noiseSuppression: false, echoCancellation: false, autoGainControl: false };
  const microphone = await navigator.mediaDevices.getUserMedia({ audio });
  const context = new AudioContext();
  await context.audioWorklet.addModule("microphone.js");
  const tap = new AudioWorkletNode(context, "tap", { numberOfOutputs: 0 });
  const stream = open({ model, rate: context.sampleRate });
  tap.port.onmessage = ({ data }) => stream.send(data);
  context.createMediaStreamSource(microphone).connect(tap);
  return () => {
    tap.port.onmessage = null;
    microphone.getTracks().forEach((track) => track.stop());
    context.close();
    stream.end();
  };
}

function speaking(model) {
  let end = null;
  const button = make("button", {}, "Record");
  const finish = () => {
    end?.();
    [end, button.textContent] = [null, "Record"];
  };
  button.onclick = async () => {
    if (end) return finish();
    button.disabled = true;
    byId("answer").replaceChildren();
    try {
      [end, button.textContent] = [await record(model), "Stop"];
      const close = stop;
      stop = () => (finish(), close());
      if (!button.isConnected) stop(); // another model was chosen meanwhile
    } catch (error) {
      complain(error);
    }
    button.disabled = false;
  };
  const file = make("input", { type: "file", accept: "audio/*", ariaLabel: "A recording" });
  file.onchange = () => file.files[0] && post(model, file.files[0]);
  return [button, file];
}

function tensors(model, { inputs, sample_shapes, fitted }) {
  const zeros = ([size, ...rest]) => (size === undefined ? 0 : Array.from({ length: size }, () => zeros(rest)));
  const sample = fitted ? [["values", [fitted.mean]]] : inputs.map(({ name }, at) => [name, zeros(sample_shapes[at])]);
  const box = textBox("JSON");
  box.value = JSON.stringify(Object.fromEntries(sample));
  return [box, make("button", { onclick: () => post(model, box.value) }, "Run")];
}

function tree(model) {
  const box = textBox("A tree in brackets");
  box.value = "(_ (_ It) (_ (_ is) (_ (_ very) (_ good))))";
  return [box, make("button", { onclick: () => post(model, box.value) }, "Run")];
}

function graph(model, { fitted }) {
  const usual = (features) => Object.fromEntries(features.map(({ key, categories, mean }) => [key, categories[0] ?? mean]));
  const nodes = [0, 1, 2].map((id) => ({ id, ...usual(fitted.nodes) }));
  const edges = fitted.directed.length ? [0, 1].map((source) => ({ source, target: source + 1, ...usual(fitted.edges) })) : [];
  const box = textBox("Node-link JSON");
  box.value = JSON.stringify({ directed: fitted.directed[0] ?? false, nodes, edges });
  const file = make("input", { type: "file", accept: ".json", ariaLabel: "A graph" });
  file.onchange = () => file.files[0] && post(model, file.files[0]);
  return [box, make("button", { onclick: () => post(model, box.value) }, "Run"), file];
}

function picture(model) {
  const file = make("input", { type: "file", accept: "image/jpeg,image/png,image/webp", ariaLabel: "An image" });
  const shown = make("img", { className: "picture", alt: "" });
  file.onchange = () => {
    const [image] = file.files;
    if (!image) return;
    URL.revokeObjectURL(shown.src);
    shown.src = URL.createObjectURL(image);
    byId("answer").replaceChildren();
    const stream = open({ model });
    for (let at = 0; at < image.size; at += PIECE_BYTES) stream.send(image.slice(at, at + PIECE_BYTES));
    stream.end();
  };
  return [file, shown];
}

// The controls for each kind of input.
const CONTROLS = {
  prompt: prompting,
  audio: speaking,
  tensors,
  document: (model, recipe) => (recipe.fitted?.nodes ? graph : tree)(model, recipe),
  image: picture,
};

export function tryModel({ name, version, input_kind, recipe, credit, license }) {
  const model = `${name}@${version}`;
  stop();
  byId("trying").textContent = model;
  byId("credit").textContent = [credit, license].filter(Boolean).join(" ");
  for (const id of ["problem", "answer"]) byId(id).replaceChildren();
  byId("controls").replaceChildren(...(CONTROLS[input_kind] ?? typing)(model, recipe));
}
