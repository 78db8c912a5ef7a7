// node run.mjs FOLDER/model.wasm INPUT... OUTPUT...
// Runs the model once, on one raw file for each tensor. model.h must be in the same folder.
import { readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";

import { load } from "./model.mjs";

const [wasm, ...files] = process.argv.slice(2);
const model = await load(readFileSync(wasm), readFileSync(join(dirname(wasm), "model.h"), "utf8"));
const bytesOf = (array) => new Uint8Array(array.buffer, array.byteOffset, array.byteLength);

for (const input of model.inputs) {
  const file = files.shift();
  const data = readFileSync(file);
  if (data.length !== input.byteLength) throw new Error(`${file}: expected ${input.byteLength} bytes`);
  bytesOf(input).set(data);
}
model.run();
for (const output of model.outputs) writeFileSync(files.shift(), bytesOf(output));
