#!/usr/bin/env node
// Cargo runs a test program that it has built for wasm32 through this script. Such a program cannot
// print, so a test that fails shows as a trap, and the trap's stack names the test.
import { readFileSync } from "node:fs";

Error.stackTraceLimit = 100;
const { instance } = await WebAssembly.instantiate(readFileSync(process.argv[2]));
process.exitCode = instance.exports.main(0, 0);
