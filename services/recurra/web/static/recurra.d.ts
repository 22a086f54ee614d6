/** Recurra's client for browsers and Node. */

export type ErrorCode =
  | "BadInput" | "TooLarge" | "UnknownModel" | "DamagedModel" | "ServerFull" | "StreamExpired"
  | "Unavailable" | "TimedOut" | "Unauthenticated" | "SetupError" | "InternalError" | (string & {});

export class RecurraError extends Error {
  constructor(code: ErrorCode, message: string, index?: number);
  code: ErrorCode;
  /** Which of a request's inputs it is about, if it is about one. */
  index?: number;
}

export interface ClientOptions {
  token?: string;
  /** How long a stream looks for another server. 30 unless given; 0 turns resuming off. */
  resumeTimeoutS?: number;
  /** After this much silence a server counts as gone. 10 unless given; heartbeats are up to 4 s apart. */
  silenceTimeoutS?: number;
  /** How long `send` waits while nobody reads the updates. 60 unless given. */
  sendTimeoutS?: number;
  /** In place of the global one, which Node has from version 22. */
  WebSocket?: new (url: string, protocols: string[]) => unknown;
}

/** Settings for search and sampling. The model chooses any that is left out. */
export interface Decoding {
  beam?: number;
  alternatives?: number;
  max_tokens?: number;
  phrases?: string[];
  boost?: number;
  vocabulary?: string[];
  temperature?: number;
  top_k?: number;
  top_p?: number;
  stop?: string[];
  seed?: number;
  score_only?: boolean;
}

/** Raw samples, little-endian, with the channels interleaved. */
export interface AudioFormat {
  rate: number;
  encoding?: "pcm16" | "float32" | "mulaw" | "alaw";
  channels?: number;
}

export interface StreamOptions {
  /** For a stream of audio, and for no other. */
  audio?: AudioFormat;
  decoding?: Decoding;
  /** Ask for no partial results. */
  finalsOnly?: boolean;
}

/** Nested arrays of numbers, with null for a gap. */
export type Values = number | boolean | null | ArrayLike<Values>;

/** Text; pre-tokenised words; bytes of audio or of an image file; or tensors, alone or by name. */
export type Chunk = string | string[] | ArrayBuffer | ArrayBufferView | Values[] | Record<string, Values>;

export type Boundary = "none" | "sentence" | "forced";

export interface Span {
  text: string;
  /** In code points, which are not a JavaScript string's indices past an emoji. */
  start: number;
  end: number;
  label: string;
  score: number;
}

export interface Token extends Span {
  boundary: Boundary;
}

export interface Alternative {
  text: string;
  score: number;
}

export interface Passage {
  text: string;
  start: number;
  end: number;
  boundary: Boundary;
  done: boolean;
  score: number;
  cut_short: boolean;
  alternatives: Alternative[];
}

export interface Word {
  text: string;
  start_s: number;
  end_s: number;
  confidence: number;
}

export interface Utterance extends Word {
  forced: boolean;
  words: Word[];
  alternatives: Alternative[];
}

/** A result as `recurra predict --json` prints it. The model's task decides which fields it has. */
export interface Result {
  tokens?: Token[];
  spans?: Span[];
  text?: string;
  score?: number | null;
  passages?: Passage[];
  utterances?: Utterance[];
  label?: string | null;
  probabilities?: Record<string, number>;
  values?: Record<string, Values>;
}

export interface Update {
  /** These follow the earlier finals, and never change. */
  final: Result[];
  /** The whole current partial result, which follows the finals. */
  provisional: Result[];
}

export interface ModelInfo {
  name: string;
  version: number;
  task: string;
  input_kind: string;
  result_kind: string;
  labels: string[];
  scores: Record<string, number>;
  [field: string]: unknown;
}

/** A live stream, which moves to another server by itself. Leaving a loop over it cancels it. */
export interface Stream extends AsyncIterable<Update> {
  /** NAME@VERSION, once a server has opened the stream. */
  readonly model: string;
  /** The same, or the reason that it could not be opened. There is no need to wait for it. */
  readonly opened: Promise<string>;
  /** How many messages have no answer yet. */
  readonly pending: number;
  /** How many times it has moved to another server. */
  readonly reconnections: number;
  /** Queue a chunk, which may end anywhere. Await it to be slowed while updates are unread. */
  send(chunk: Chunk): Promise<void>;
  /** End the sentence, utterance, prompt or document. */
  flush(): Promise<void>;
  /** End the input. The updates end once it is all answered. */
  close(): void;
  /** End the stream at once. */
  cancel(): void;
}

export class Client {
  /** `baseUrl` is the server's HTTP address, such as `http://127.0.0.1:8000`. */
  constructor(baseUrl: string | URL, options?: ClientOptions);
  models(options?: { everyVersion?: boolean; signal?: AbortSignal }): Promise<ModelInfo[]>;
  model(name: string, options?: { signal?: AbortSignal }): Promise<ModelInfo>;
  /** Answer one whole input. Bytes, a Blob, or a string with a `contentType` are sent as a file. */
  predict(
    name: string,
    input: Chunk | Blob,
    options?: { decoding?: Decoding; contentType?: string; signal?: AbortSignal },
  ): Promise<{ model: string; results: Result[] }>;
  open(name: string, options?: StreamOptions): Stream;
}
