// Numbers, times and scores in words.

const SCORE_NAMES = {
  accuracy: "accuracy",
  bits_per_character: "bits per character",
  bleu: "BLEU",
  cer: "character error rate",
  chrf: "chrF",
  coverage: "interval coverage",
  cross_entropy: "cross-entropy",
  f1: "F1",
  mae: "mean absolute error",
  mse: "mean squared error",
  raw_accuracy: "accuracy from raw text",
  raw_f1: "F1 from raw text",
  rmse: "root mean squared error",
  sentence_f1: "sentence splitting F1",
  wer: "word error rate",
  word_f1: "word splitting F1",
};
const PERCENTAGE = /(accuracy|f1|precision|recall|probability|coverage|^wer|^cer)$/;
const COUNTS = new Set(["clips", "examples", "images", "sentences", "tokens", "values", "words"]);

export const short = (number) => number.toLocaleString("en", Math.abs(number) < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 });

export const capitalised = (text) => text.replace(/^[a-z](?![a-z]*[A-Z])/, (letter) => letter.toUpperCase());

/** Whether a key of a model's `scores` is the size of its dev set, and not a score. */
export const isCount = (key) => COUNTS.has(key);

export function scoreName(key) {
  if (Object.hasOwn(SCORE_NAMES, key)) return SCORE_NAMES[key];
  const [, baseline, error] = key.match(/^(.+)_(r?mse)$/) ?? [];
  return (baseline ? `${baseline} baseline's ${error.toUpperCase()}` : key).replaceAll("_", " ");
}

export function scoreValue(key, value) {
  if (value === null) return "not finite";
  return PERCENTAGE.test(key) ? `${value.toFixed(1)}%` : short(value);
}

export function duration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 90 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}
