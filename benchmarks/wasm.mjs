// The half of wasm.py that runs in node, in the folder that holds the built model.
import { readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { runInThisContext } from "node:vm";

import { load } from "../examples/deploy/web/model.mjs";

const ROUNDS = 15;
const ROUND_MS = 40;
const [packages, path, portsText] = process.argv.slice(2);
const ports = JSON.parse(portsText);
const require = createRequire(join(packages, "node_modules/"));
const bytesOf = (array) => new Uint8Array(array.buffer, array.byteOffset, array.byteLength);

async function onnxruntime(inputs) {
  const ort = require("onnxruntime-web");
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(readFileSync(path));
  const tensors = ports.map(({ dtype, shape }, at) => new ort.Tensor(dtype, inputs[at], shape));
  const feeds = Object.fromEntries(session.inputNames.map((name, at) => [name, tensors[at]]));
  return () => session.run(feeds);
}

async function litert(inputs) {
  // It is written for browsers, so pass for a worker.
  const folder = join(packages, "node_modules/@litertjs/core");
  Object.assign(globalThis, { self: globalThis, require, __dirname: join(folder, "wasm") });
  globalThis.importScripts = (file) => runInThisContext(readFileSync(file, "utf8"));
  const library = await import(pathToFileURL(join(folder, "dist/index.js")));
  await library.loadLiteRt(join(folder, "wasm"));
  const bytes = new Uint8Array(readFileSync(path));
  const model = await library.loadAndCompile(bytes, { accelerator: "wasm" });
  const tensors = ports.map(({ shape }, at) => new library.Tensor(inputs[at], shape));
  return async () => (await model.run(tensors)).forEach((each) => each.delete());
}

// The processor's time, which other processes disturb less than the clock's.
async function milliseconds(call, repeats) {
  const start = process.cpuUsage();
  for (let count = 0; count < repeats; count++) await call();
  const { user, system } = process.cpuUsage(start);
  return (user + system) / 1000 / repeats;
}

const model = await load(readFileSync("model.wasm"), readFileSync("model.h", "utf8"));
model.inputs.forEach((input, at) => bytesOf(input).set(readFileSync(`input${at}`)));
model.run();
model.outputs.forEach((output, at) => writeFileSync(`output${at}`, bytesOf(output)));

const inputs = model.inputs.map((input) => input.slice());
const calls = path.endsWith(".onnx")
  ? { qnn: model.run, "onnxruntime-web": await onnxruntime(inputs) }
  : { qnn: model.run, "LiteRT.js": await litert(inputs) };
const times = {};
const repeats = {};
for (const [name, call] of Object.entries(calls)) {
  await milliseconds(call, 3);
  repeats[name] = Math.ceil(ROUND_MS / Math.max(await milliseconds(call, 3), 0.01));
  times[name] = [];
}
for (let round = 0; round < ROUNDS; round++)
  for (const name in calls) times[name].push(await milliseconds(calls[name], repeats[name]));
writeFileSync("times.json", JSON.stringify(times));
