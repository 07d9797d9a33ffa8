// Compiles every shader in a folder with Dawn, which needs no GPU for that, and prints what it refuses.
//
//     node dawn.mjs FOLDER_OF_THE_WEBGPU_PACKAGE FOLDER_OF_SHADERS

import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const [library, folder] = process.argv.slice(2);
const { create } = await import(pathToFileURL(join(library, "index.js")));
const gpu = create(["backend=null"]);
const adapter = await gpu.requestAdapter();
const device = await adapter.requestDevice({ requiredFeatures: ["shader-f16", "subgroups"] });

let refused = 0;
for (const name of readdirSync(folder)) {
  const text = readFileSync(join(folder, name), "utf8");
  // naga has subgroups without this directive, and refuses it.
  const directive = text.includes("@builtin(subgroup_id)") ? "enable subgroups; " : "";
  device.pushErrorScope("validation");
  device.createShaderModule({ label: name, code: directive + text });
  const error = await device.popErrorScope();
  if (error) {
    console.log(error.message);
    refused += 1;
  }
}
device.destroy();
// Node would wait for as long as `gpu` lives.
process.stdout.write("", () => process.exit(gpu && refused === 0 ? 0 : 1));
