// Streams a text in two halves with the JavaScript client, and calls `between` in the middle.
// It imports nothing, so that a browser can run it too.
export async function interrupted(client, text, between) {
  const stream = client.open("en-pos");
  const tokens = [];
  const reading = (async () => {
    for await (const { final } of stream) tokens.push(...final.flatMap((one) => one.tokens));
  })();
  const half = text.length >> 1;
  await stream.opened;
  await stream.send(text.slice(0, half));
  await between();
  await stream.send(text.slice(half));
  stream.close();
  await reading;
  return { tokens, reconnections: stream.reconnections };
}
