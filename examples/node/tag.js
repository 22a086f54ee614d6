// Streams text to a tagger, with a client made from the .proto alone.
//
//   npm install && node tag.js 127.0.0.1:50051

import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../proto/recurra/v1/inference.proto", import.meta.url));
const { Inference } = grpc.loadPackageDefinition(loadSync(proto, { arrays: true })).recurra.v1;
const client = new Inference(process.argv[2] ?? "127.0.0.1:50051", grpc.credentials.createInsecure());

const stream = client.streamText();
stream.on("data", (response) => response.final.forEach((token) => console.log(token.text, token.label)));
stream.on("end", () => client.close());

stream.write({ config: { model: "en-pos-live" } });
for (const text of ["Dogs lo", "ve old sh", "oes."]) stream.write({ text });
stream.end();
