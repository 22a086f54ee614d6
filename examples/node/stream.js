// Streams standard input to a tagger with Recurra's JavaScript client. Restart the server meanwhile,
// and no word is lost or repeated.
//
//   recurra serve --http 127.0.0.1:8000
//   npm install && echo "Dogs love old shoes." | node stream.js http://127.0.0.1:8000
//
// Node 20 needs `node --experimental-websocket`.

import { Client } from "recurra";

const client = new Client(process.argv[2] ?? "http://127.0.0.1:8000", { token: process.env.RECURRA_INFERENCE_TOKEN });
const stream = client.open("en-pos-live", { finalsOnly: true });

async function send() {
  for await (const text of process.stdin.setEncoding("utf8")) await stream.send(text);
  stream.close();
}

async function print() {
  for await (const { final } of stream) {
    for (const token of final.flatMap((result) => result.tokens)) console.log(token.text, token.label);
  }
}

await Promise.all([send(), print()]);
