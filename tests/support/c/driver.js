// What driver.c's main does, for WebAssembly: node driver.js MODULE FLOATS
const fs = require("fs");
const [path, floats] = process.argv.slice(2);
const compiled = new WebAssembly.Module(fs.readFileSync(path));
const { memory, drive } = new WebAssembly.Instance(compiled, {}).exports;
const request = fs.readFileSync(0);
const start = memory.grow(Math.ceil((4 * floats) / 65536)) * 65536;
const bytes = new Uint8Array(memory.buffer, start, 4 * floats);
bytes.set(request);
drive(start);
process.stdout.write(Buffer.from(bytes.subarray(request.length)));
