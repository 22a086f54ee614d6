// Example files, for the kinds of input that a model's description cannot hold.

import { make } from "./dom.js";

export async function exampleRecording() {
  const response = await fetch(new URL("example.ogg", import.meta.url));
  return new File([await response.blob()], "the example recording");
}

/** Returns a drawing of a red ball on grass, under a blue sky. */
export async function exampleImage() {
  const canvas = make("canvas", { width: 320, height: 200 });
  const context = canvas.getContext("2d");
  context.fillStyle = "#9cf";
  context.fillRect(0, 0, 320, 130);
  context.fillStyle = "#4a4";
  context.fillRect(0, 130, 320, 70);
  context.fillStyle = "#d22";
  context.arc(160, 130, 40, 0, 2 * Math.PI);
  context.fill();
  return new File([await new Promise((resolve) => canvas.toBlob(resolve))], "the example image");
}
