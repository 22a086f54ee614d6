// Recurra's client for browsers and Node. recurra.d.ts documents it, and docs/websocket.md the frames.

// Sizes are bytes of a binary frame or characters of a JSON one, plus an overhead for each message.
const MESSAGE_OVERHEAD = 64;
const MAX_UNREAD_SIZE = 2 ** 20; // of the input whose answer the caller has not read
const MAX_REPLAY_SIZE = 2 ** 28;
const MAX_FRAME_SIZE = 2 ** 22;
const PIECE = { characters: 2 ** 14, words: 2 ** 9, bytes: 2 ** 18 };
const FIRST_TIMEOUT_S = 1; // to retry a server that has never answered
const SILENT_TICKS = 5;
// Input that was unanswered when this many servers in a row died may be what killed them.
const MOST_SERVERS_LOST = 3;
const CLOSE_TOO_LARGE = 1009;

export class RecurraError extends Error {
  constructor(code, message, index) {
    super(message);
    Object.assign(this, { name: "RecurraError", code, index });
  }
}

export class Client {
  #url;
  #options;

  constructor(baseUrl, options = {}) {
    const { token, resumeTimeoutS = 30, silenceTimeoutS = 10, sendTimeoutS = 60 } = options;
    const { WebSocket = globalThis.WebSocket } = options;
    this.#url = new URL(baseUrl, globalThis.location?.href).href.replace(/\/$/, "");
    this.#options = { token, resumeTimeoutS, silenceTimeoutS, sendTimeoutS, WebSocket };
  }

  async models({ everyVersion = false, signal } = {}) {
    return (await this.#fetch(everyVersion ? "/v1/models?every_version=true" : "/v1/models", { signal })).models;
  }

  model(name, { signal } = {}) {
    return this.#fetch(pathOf(name), { signal });
  }

  async predict(name, input, { decoding, contentType, signal } = {}) {
    const path = `${pathOf(name)}/predict`;
    if (!contentType && !isBytes(input) && !(input instanceof Blob)) {
      const body = toJson({ ...fieldsOf(input), decoding });
      return this.#fetch(path, { method: "POST", body, signal }, "application/json");
    }
    const settings = Object.entries(decoding ?? {}).filter(([, value]) => value !== undefined);
    const query = new URLSearchParams(settings.flatMap(([key, value]) => [value].flat().map((one) => [key, one])));
    const type = contentType || input.type || "application/octet-stream";
    return this.#fetch(settings.length ? `${path}?${query}` : path, { method: "POST", body: input, signal }, type);
  }

  open(name, { audio, decoding, finalsOnly } = {}) {
    const { WebSocket, token, resumeTimeoutS } = this.#options;
    if (!WebSocket) {
      const remedy = 'use Node 22, or --experimental-websocket, or pass the "ws" package\'s as the option WebSocket';
      throw new RecurraError("SetupError", `there is no global WebSocket; ${remedy}`);
    }
    const url = `${this.#url.replace(/^http/, "ws")}${pathOf(name)}/stream`;
    const protocols = token ? ["recurra", `bearer.${base64url(token)}`] : ["recurra"];
    const config = { audio, decoding, finals_only: finalsOnly, resumable: resumeTimeoutS > 0 };
    // A WebSocket does not reveal why its handshake was refused, but a plain request does.
    const probe = () => this.model(name, { signal: AbortSignal.timeout(1000 * FIRST_TIMEOUT_S) });
    return new Stream(() => new WebSocket(url, protocols), probe, config, this.#options);
  }

  async #fetch(path, request, contentType) {
    const headers = {};
    if (contentType) headers["Content-Type"] = contentType;
    if (this.#options.token) headers.Authorization = `Bearer ${this.#options.token}`;
    let response, body;
    try {
      response = await fetch(this.#url + path, { ...request, headers });
      body = await response.text();
    } catch (error) {
      if (request.signal?.aborted) throw error;
      throw new RecurraError("Unavailable", `cannot reach ${this.#url}: ${error.cause?.message ?? error.message}`);
    }
    const answer = response.headers.get("Content-Type")?.includes("json") ? JSON.parse(body) : undefined;
    if (answer?.error) throw errorOf(answer.error);
    if (response.ok && answer) return answer;
    const code = response.status === 413 ? "TooLarge" : "Unavailable"; // a proxy's answer
    throw new RecurraError(code, `${this.#url} answered ${response.status} ${response.statusText}`);
  }
}

/** A stream's messages, numbered from 0, from the oldest that may have to be sent again. */
class Messages {
  first = 0;
  #kept = [];
  #size = 0; // of all that were ever added

  get count() {
    return this.first + this.#kept.length;
  }

  add(frame) {
    this.#kept.push({ frame, sizeBefore: this.#size });
    this.#size += (frame.byteLength ?? frame.length) + MESSAGE_OVERHEAD;
  }

  frame(number) {
    return this.#kept[number - this.first].frame;
  }

  /** The total size of the messages before this one. */
  sizeBefore(number) {
    return this.#kept[number - this.first]?.sizeBefore ?? this.#size;
  }

  dropBefore(number) {
    this.first += this.#kept.splice(0, Math.max(0, number - this.first)).length;
  }
}

class Stream {
  model = "";
  reconnections = 0;

  #newSocket;
  #probe;
  #config;
  #options;

  #messages = new Messages();
  #heldSurrogate = ""; // the first half of a character that the last chunk ended in
  #closed = false;
  #released = 0; // how many messages have had room to be sent
  #answered = 0; // how many any server has answered
  #readSize = 0; // the size of those whose answer the caller has read
  #senders = []; // the calls to `send` that wait for room, in order
  #stalledSince; // when a sender was first seen waiting behind unread updates
  #updates = []; // unread
  #readers = [];
  #opening;
  #ended = false;
  #error;

  #checkpoint; // its parts, and the number of the first message to send after it
  #cursor;
  #socket;
  #parts = []; // of a checkpoint that is arriving
  #written; // the next message for this socket; undefined until its server opens the stream
  #silentTicks = 0;
  #serversLost = 0; // since the stream last made progress
  #attempts = 0; // to connect, since a server last opened the stream
  #giveUpAt = 0;
  #watchdog;
  #retry;

  constructor(newSocket, probe, config, options) {
    [this.#newSocket, this.#probe, this.#config, this.#options] = [newSocket, probe, config, options];
    this.#opening = deferred();
    this.opened = this.#opening.promise;
    this.#connect();
    this.#watchdog = setInterval(() => this.#tick(), (1000 * options.silenceTimeoutS) / SILENT_TICKS);
  }

  get pending() {
    return this.#ended ? 0 : this.#messages.count - this.#answered;
  }

  send(chunk) {
    if (typeof chunk !== "string") return this.#queue([...this.#takeHeld(), ...framesOf(chunk)]);
    const text = this.#heldSurrogate + chunk;
    this.#heldSurrogate = endsInsideCharacter(text) ? text.slice(-1) : "";
    return this.#queue(framesOf(text.slice(0, text.length - this.#heldSurrogate.length)));
  }

  flush() {
    return this.#queue([...this.#takeHeld(), toJson({ flush: true })]);
  }

  close() {
    if (this.#closed) return;
    this.#queue([...this.#takeHeld(), toJson({ close: true })]);
    this.#closed = true;
  }

  cancel() {
    this.#updates = [];
    this.#end();
  }

  async *[Symbol.asyncIterator]() {
    try {
      while (this.#updates.length || !this.#ended) {
        if (!this.#updates.length) {
          await new Promise((resolve) => this.#readers.push(resolve));
          continue;
        }
        const { final, provisional, readSize } = this.#updates.shift();
        this.#readSize = readSize;
        this.#write();
        yield { final, provisional };
      }
      if (this.#error) throw this.#error;
    } finally {
      this.cancel();
    }
  }

  #takeHeld() {
    const held = this.#heldSurrogate;
    this.#heldSurrogate = "";
    return held ? framesOf(held) : [];
  }

  /** Add messages to send, and return a promise of there having been room for them all. */
  #queue(frames) {
    if (this.#closed) throw closedError();
    const sender = deferred();
    if (this.#ended) {
      sender.reject(this.#error ?? closedError());
      return sender.promise;
    }
    frames.forEach((frame) => this.#messages.add(frame));
    this.#senders.push({ ...sender, count: this.#messages.count });
    this.#write();
    return sender.promise;
  }

  /** Send the messages that there is room for, and let their senders go on. */
  #write() {
    if (this.#ended) return;
    const messages = this.#messages;
    while (this.#released < messages.count && messages.sizeBefore(this.#released) - this.#readSize < MAX_UNREAD_SIZE) {
      this.#released++;
      this.#stalledSince = undefined;
    }
    while (this.#written < this.#released) this.#socket.send(messages.frame(this.#written++));
    while (this.#senders[0]?.count <= this.#released) this.#senders.shift().resolve();
  }

  #tick() {
    const { silenceTimeoutS, sendTimeoutS } = this.#options;
    if (this.#senders.length && this.#updates.length) {
      this.#stalledSince ??= performance.now();
      if (performance.now() - this.#stalledSince > 1000 * sendTimeoutS) {
        return this.#end(new RecurraError("TimedOut", "the stream is stalled: read its updates while you send"));
      }
    }
    // A server that sends cursors sends heartbeats too.
    const expectsFrames = this.#socket && (this.#cursor || this.#written === undefined);
    if (expectsFrames && ++this.#silentTicks > SILENT_TICKS) {
      this.#lost(new RecurraError("Unavailable", `the server has said nothing for ${silenceTimeoutS} s`), true);
    }
  }

  #connect() {
    const socket = (this.#socket = this.#newSocket());
    const on = (type, listener) => socket.addEventListener(type, (event) => socket === this.#socket && listener(event));
    on("open", () => {
      for (const checkpoint of this.#checkpoint?.parts ?? []) socket.send(toJson({ checkpoint }));
      socket.send(toJson({ config: this.#config, cursor: this.#cursor }));
    });
    on("message", ({ data }) => this.#receive(JSON.parse(data)));
    const lose = () => this.#lost(new RecurraError("Unavailable", `no connection to ${socket.url}`), true);
    on("error", lose);
    on("close", ({ code }) => {
      if (code === CLOSE_TOO_LARGE) this.#end(tooLargeError());
      else lose();
    });
  }

  #receive(frame) {
    this.#silentTicks = 0;
    if (frame.error) {
      const { code } = frame.error;
      const passing = code === "Unavailable" || (code === "ServerFull" && this.model);
      return passing ? this.#lost(errorOf(frame.error), false) : this.#end(errorOf(frame.error));
    }
    if (frame.model) {
      this.reconnections += this.model ? 1 : 0;
      [this.model, this.#attempts, this.#written] = [frame.model, 0, this.#messages.first];
      this.#opening.resolve(frame.model);
      this.#write();
    }
    if (frame.final) this.#addUpdate(frame);
    if (frame.checkpoint) this.#parts.push(frame.checkpoint);
    if (frame.messages !== undefined) {
      this.#checkpoint = { parts: this.#parts.splice(0), messages: frame.messages };
      this.#messages.dropBefore(frame.messages);
    }
    this.#cursor = frame.cursor ?? this.#cursor;
    if (frame.done) this.#end();
  }

  #addUpdate({ final, provisional, answered }) {
    if (final.length || answered > this.#answered) this.#serversLost = 0;
    else if (answered < this.#answered) return; // a new server is catching up
    const messages = this.#messages;
    this.#answered = Math.max(answered, this.#answered);
    const readSize = messages.sizeBefore(this.#answered);
    this.#updates.push({ final, provisional, readSize });
    if (!this.#checkpoint || readSize - messages.sizeBefore(messages.first) > MAX_REPLAY_SIZE) {
      messages.dropBefore(answered - 1); // a checkpoint that follows may ask for the last one again
    }
    this.#wakeReaders();
  }

  /** Leave the current server, and try again or fail. `died` is false if it ended the call on purpose. */
  #lost(error, died) {
    if (died && this.#written > this.#answered) this.#serversLost++;
    this.#disconnect();
    const fail = (reason) => this.#end(new RecurraError("Unavailable", `${error.message}; ${reason}`));
    if (this.model && !this.#config.resumable) return this.#end(error);
    if (this.#serversLost >= MOST_SERVERS_LOST) {
      return fail(`${this.#serversLost} servers in a row were lost with the same input unanswered, so it is sent to no more`);
    }
    if (!this.#checkpoint && (this.#answered || this.#updates.length)) return this.#end(error);
    if (this.#messages.first > (this.#checkpoint?.messages ?? 0)) {
      return fail("more input had passed with no checkpoint than a client keeps to replay");
    }
    const { resumeTimeoutS } = this.#options;
    const now = performance.now();
    if (!this.#attempts) this.#giveUpAt = now + 1000 * Math.min(resumeTimeoutS, this.model ? Infinity : FIRST_TIMEOUT_S);
    if (now >= this.#giveUpAt) return died ? this.#explain(error) : this.#end(error);
    const waitMs = Math.min(10 * (2 ** this.#attempts++ - 1), 1000) * (0.5 + Math.random() / 2);
    this.#retry = setTimeout(() => this.#connect(), Math.min(waitMs, this.#giveUpAt - now));
  }

  /** Fail with the reason that the server gives to a plain request, if it gives one. */
  async #explain(error) {
    const refusal = await this.#probe().catch((thrown) => thrown);
    this.#end(refusal instanceof RecurraError ? refusal : error);
  }

  #disconnect() {
    const socket = this.#socket;
    [this.#socket, this.#written, this.#parts, this.#silentTicks] = [undefined, undefined, [], 0];
    socket?.close();
  }

  #end(error) {
    if (this.#ended) return;
    [this.#ended, this.#error, this.#messages, this.#checkpoint] = [true, error, new Messages(), undefined];
    this.#disconnect();
    clearInterval(this.#watchdog);
    clearTimeout(this.#retry);
    for (const waiter of [this.#opening, ...this.#senders.splice(0)]) waiter.reject(error ?? closedError());
    this.#wakeReaders();
  }

  #wakeReaders() {
    this.#readers.splice(0).forEach((wake) => wake());
  }
}

/** Cut a chunk into frames. Bytes are copied, since the caller may reuse its buffer. */
function framesOf(chunk) {
  if (isBytes(chunk)) {
    const bytes = ArrayBuffer.isView(chunk) ? new Uint8Array(chunk.buffer, chunk.byteOffset, chunk.byteLength) : new Uint8Array(chunk);
    return pieces(bytes, PIECE.bytes);
  }
  const { text, words, values } = fieldsOf(chunk);
  if (text !== undefined) return pieces(text, PIECE.characters).map((text) => toJson({ text }));
  if (words) return pieces(words, PIECE.words).map((words) => toJson({ words }));
  const frame = toJson({ values }); // tensors are one run of the model, and cannot be cut
  if (frame.length > MAX_FRAME_SIZE) throw tooLargeError();
  return [frame];
}

/** Cut a string or an array into pieces of at most `size`, and never inside a character. */
function pieces(whole, size) {
  const made = [];
  for (let start = 0; start < whole.length; start += made.at(-1).length) {
    const piece = whole.slice(start, start + size);
    made.push(typeof piece === "string" && piece.length === size && endsInsideCharacter(piece) ? piece.slice(0, -1) : piece);
  }
  return made;
}

/** The JSON field that holds an input: `text`, `words` or `values`. */
function fieldsOf(input) {
  if (typeof input === "string") return { text: input };
  if (Array.isArray(input)) return input.every((one) => typeof one === "string") ? { words: input } : { values: input };
  if (input && [Object.prototype, null].includes(Object.getPrototypeOf(input))) return { values: input };
  throw new RecurraError("BadInput", `input is a string, an array, bytes or an object of arrays, not ${input}`);
}

/** A promise with its `resolve` and `reject`. A caller may ignore it: iteration reports the error too. */
function deferred() {
  const made = {};
  made.promise = new Promise((resolve, reject) => Object.assign(made, { resolve, reject }));
  made.promise.catch(() => {});
  return made;
}

const closedError = () => new RecurraError("BadInput", "the stream is closed, and takes no more input");
const tooLargeError = () => new RecurraError("TooLarge", "a chunk is over the limit of 4 MiB as JSON");
const errorOf = ({ code, message, index }) => new RecurraError(code, message, index ?? undefined);
const pathOf = (name) => `/v1/models/${encodeURIComponent(name)}`;
const isBytes = (value) => value instanceof ArrayBuffer || ArrayBuffer.isView(value);
const endsInsideCharacter = (text) => /[\ud800-\udbff]/.test(text.slice(-1));
const toJson = (value) => JSON.stringify(value, (_, one) => (ArrayBuffer.isView(one) ? Array.from(one) : one));
const base64url = (text) => btoa(text).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
