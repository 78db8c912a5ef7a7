// Runs a model that `qnn build --triple wasm32-unknown-unknown` wrote, in node or in a browser.

const ARRAYS = {
  bool: Uint8Array, int8: Int8Array, uint8: Uint8Array, int16: Int16Array, uint16: Uint16Array,
  int32: Int32Array, uint32: Uint32Array, int64: BigInt64Array, uint64: BigUint64Array,
  float16: Uint16Array, float32: Float32Array, float64: Float64Array,
};
const PAGE_BYTES = 65536;

// Takes the bytes of model.wasm and the text of model.h. Fill `inputs`, call `run`, and read
// `outputs`: both are typed arrays over the model's own memory.
export async function load(wasm, header) {
  const { exports } = (await WebAssembly.instantiate(wasm)).instance;
  const macro = (name) => header.match(new RegExp(`#define MODEL_${name} "?(\\w+)`))[1];
  const alignment = Number(macro("ALIGNMENT"));

  let end = exports.__heap_base.value;
  function allocate(bytes) {
    const start = Math.ceil(end / alignment) * alignment;
    end = start + Number(bytes);
    return start;
  }
  const tensors = (role) =>
    Array.from({ length: macro(`${role}_COUNT`) }, (_, index) => ({
      start: allocate(macro(`${role}_${index}_BYTES`)),
      length: Number(macro(`${role}_${index}_SIZE`)),
      Type: ARRAYS[macro(`${role}_${index}_DTYPE`)],
    }));
  const [arena, state] = [allocate(macro("ARENA_BYTES")), allocate(macro("STATE_BYTES"))];
  const [inputs, outputs] = [tensors("INPUT"), tensors("OUTPUT")];

  const { memory } = exports;
  memory.grow(Math.max(0, Math.ceil((end - memory.buffer.byteLength) / PAGE_BYTES)));
  const view = ({ start, length, Type }) => new Type(memory.buffer, start, length);
  const addresses = [...inputs, ...outputs].map(({ start }) => start);
  const reset = () => exports.model_reset(state);
  function run() {
    const status = exports.model_run(...addresses, arena, state, 0, 0);
    if (status !== 0) throw new Error(header.match(`case ${status}: return "(.*)"`)[1]);
  }
  reset();
  return { inputs: inputs.map(view), outputs: outputs.map(view), run, reset };
}
