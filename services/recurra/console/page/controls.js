// The controls for each kind of input.

import { byId, fill, make } from "./dom.js";
import { exampleImage, exampleRecording } from "./examples.js";
import { record } from "./microphone.js";
import { Requests } from "./requests.js";
import { withHeader } from "./rows.js";
import { clear, invalidate, run } from "./run.js";

const PAUSE_MS = 700; // after which typed text counts as ended
const UNTYPED = "application/octet-stream"; // the server reads it as the model's kind of input

const drafts = new Map(); // what was typed, for each sort of text, so that it outlives a change of model

const button = (text, onclick, className = "") => make("button", { onclick, className }, text);

/** Returns a text box with the draft of its `sort`, and a button that fills in the model's example. */
function editor({ sort, placeholder, example, onInput, submit }) {
  const isProse = sort === "prose";
  const properties = { placeholder, ariaLabel: "Input", dir: "auto", rows: isProse ? 3 : 5, spellcheck: false };
  const box = make("textarea", { ...properties, className: isProse ? "" : "data", value: drafts.get(sort) ?? "" });
  box.oninput = () => {
    drafts.set(sort, box.value);
    if (box.value.trim()) onInput();
    else clear();
  };
  box.onkeydown = ({ key, ctrlKey, metaKey }) => void (key === "Enter" && (ctrlKey || metaKey) && submit());
  function fillIn() {
    drafts.set(sort, (box.value = example));
    submit();
  }
  return [box, example ? button("Example", fillIn) : ""];
}

/** Returns an editor whose text runs when a button is pressed. `work(attempt, text)` runs it. */
function form({ action = "Run", allowsEmpty = false, work, ...settings }) {
  const onInput = () => invalidate(`The input has changed. Press ${action} for its answer.`);
  const [box, example] = editor({ ...settings, onInput, submit });
  function submit() {
    const text = box.value;
    if (text.trim() || allowsEmpty) run((attempt) => work(attempt, text));
    else box.focus();
  }
  if (box.value.trim()) submit();
  return [box, button(action, submit, "primary"), example];
}

/** Returns a button that asks for a file, with its hidden input. */
function filePicker(text, accept, onFile) {
  const input = make("input", { type: "file", accept, hidden: true });
  input.onchange = () => {
    const [file] = input.files;
    input.value = ""; // or choosing the same file again would be no change
    if (file) onFile(file);
  };
  return [button(text, () => input.click()), input];
}

const runFile = (work) => (file) => run((attempt) => work(attempt, file), { source: file.name });

/** What is typed at the end goes on down the same stream. Any other edit starts another. */
function typing({ usage }, requests) {
  let live = null; // the stream that still takes text, its attempt, and what it has been sent
  let pause;
  const [box, example] = editor({ sort: "prose", placeholder: "Type here", example: usage.example, onInput, submit });

  function start(isWhole) {
    clearTimeout(pause);
    run((attempt) => {
      live = { attempt, stream: requests.open(attempt), sent: "" };
      const { stream } = live;
      sendRest();
      if (isWhole) end();
      return requests.follow(attempt, stream, { isEdited: !isWhole });
    });
  }
  function sendRest() {
    live.stream.send(box.value.slice(live.sent.length));
    live.sent = box.value;
    clearTimeout(pause);
    pause = setTimeout(end, PAUSE_MS);
  }
  function end() {
    clearTimeout(pause);
    live.stream.close();
    live = null;
  }
  function onInput() {
    if (!live || live.attempt.signal.aborted || !box.value.startsWith(live.sent)) return start(false);
    live.attempt.wait({ stale: true });
    sendRest();
  }
  function submit() {
    start(true);
  }

  if (box.value.trim()) submit();
  return [box, example];
}

function prompting({ usage }, requests) {
  const temperature = make("input", { type: "number", min: 0, max: 100, step: 0.1, value: 0.8 });
  temperature.oninput = () => invalidate("The temperature has changed. Press Write for a new text.");
  function work(attempt, prompt) {
    const decoding = { temperature: Number(temperature.value), seed: Math.floor(Math.random() * 2 ** 31) };
    const stream = requests.open(attempt, { decoding });
    stream.send(prompt);
    stream.close();
    return requests.follow(attempt, stream, { prompt });
  }
  const settings = { sort: "prose", placeholder: "The start of a text", example: usage.example, work };
  return [...form({ ...settings, action: "Write", allowsEmpty: true }), make("label", {}, "Temperature", temperature)];
}

function documents({ usage }, requests) {
  const work = (attempt, text) => requests.predict(attempt, text, UNTYPED);
  const settings = { sort: "document", placeholder: usage.example, example: usage.example, work };
  return [...form(settings), ...filePicker("Choose a file…", "", runFile(work))];
}

function tensors({ usage }, requests) {
  const work = (attempt, json) => requests.predict(attempt, json, UNTYPED);
  const placeholder = "JSON, with nested lists for each input by name";
  return form({ sort: "tensors", placeholder, example: usage.example, work });
}

function table({ usage }, requests) {
  const work = async (attempt, text) => requests.predictTable(attempt, withHeader(text, usage.columns));
  const placeholder = `A row on each line, oldest first: ${usage.columns.join(", ")}`;
  const onFile = runFile((attempt, file) => requests.predictTable(attempt, file));
  const settings = { sort: "table", placeholder, example: usage.example, work };
  return [...form(settings), ...filePicker("Choose a CSV file…", ".csv,.tsv,.txt", onFile)];
}

function speech(_, requests) {
  let stop = null; // ends the recording
  const cannotRepeat = "The server is not answering, so the recording has stopped.";
  const toggle = button("Record", () => (stop ? stop() : run(listen, { cannotRepeat })), "primary");

  async function listen(attempt) {
    let stream;
    attempt.wait({ status: "Waiting for the microphone…" });
    attempt.show([]); // the server owes nothing while the user decides whether to allow it
    const { rate, stop: release } = await record((samples) => stream?.send(samples));
    if (attempt.signal.aborted) return release();
    stream = requests.open(attempt, { audio: { rate, encoding: "float32" } });
    const finish = () => {
      if (stop !== finish) return;
      [stop, toggle.textContent] = [null, "Record"];
      release();
      stream.close();
    };
    [stop, toggle.textContent] = [finish, "Stop"];
    attempt.signal.addEventListener("abort", finish);
    attempt.wait({ status: "Listening…" });
    await requests.follow(attempt, stream, { status: "Listening…" });
  }

  const onFile = runFile((attempt, file) => requests.predict(attempt, file, UNTYPED));
  return [toggle, button("Example", async () => onFile(await exampleRecording())), ...filePicker("Choose a recording…", "audio/*", onFile)];
}

function picture(_, requests) {
  const preview = make("div", { className: "picture" });
  function onFile(file) {
    const image = make("img", { alt: file.name, src: URL.createObjectURL(file) });
    image.onload = image.onerror = () => URL.revokeObjectURL(image.src);
    preview.replaceChildren(image);
    runFile(caption)(file);
  }
  async function caption(attempt, file) {
    const bytes = await file.arrayBuffer();
    attempt.signal.throwIfAborted();
    const stream = requests.open(attempt);
    stream.send(bytes);
    stream.close();
    await requests.follow(attempt, stream);
  }
  const picker = filePicker("Choose an image…", "image/jpeg,image/png,image/webp", onFile);
  return [...picker, button("Example", async () => onFile(await exampleImage())), preview];
}

const BY_INPUT_KIND = {
  text: typing,
  prompt: prompting,
  document: documents,
  tensors: (model, requests) => (model.usage.columns.length ? table : tensors)(model, requests),
  audio: speech,
  image: picture,
};

/** Shows a model's controls, and runs any text that was typed for an earlier one. */
export function showControls(model) {
  const controls = byId("controls");
  const focused = [...controls.children].indexOf(document.activeElement);
  const build = BY_INPUT_KIND[model.input_kind];
  clear();
  controls.replaceChildren(...(build ? build(model, new Requests(model)) : []));
  if (!build && !model.problem) fill(byId("problem"), "This console does not know the model's kind of input. Upgrade Recurra.");
  controls.children[focused]?.focus(); // a new live version may arrive as one types
}
