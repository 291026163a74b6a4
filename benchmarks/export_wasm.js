// Prints the least microseconds that a block takes in each module: node export_wasm.js BLOCK FILE...
const fs = require("fs");
const [block, ...paths] = process.argv.slice(2);
const calls = paths.map((path) => {
  const wasm = new WebAssembly.Instance(new WebAssembly.Module(fs.readFileSync(path))).exports;
  const table = 65536 * wasm.memory.grow(2 + (wasm.model_state_bytes() >> 16));
  const [x, out, state] = [1024, 32768, 65536].map((offset) => table + offset);
  new Uint32Array(wasm.memory.buffer, table)[0] = x;
  new Float32Array(wasm.memory.buffer, x, block).forEach((_, k, xs) => (xs[k] = Math.sin(k / 9)));
  wasm.model_init(state);
  return () => wasm.model_run(state, table, out, block);
});
const best = calls.map(() => Infinity);
for (let round = 0; round < 3000; round++)
  calls.forEach((call, k) => {
    const start = performance.now();
    call();
    best[k] = Math.min(best[k], 1000 * (performance.now() - start));
  });
console.log(best.join(" "));
