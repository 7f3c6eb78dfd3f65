// Builds the parts that are named as arguments, or all of them.
import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

process.chdir(import.meta.dirname);
const common = {
  absWorkingDir: import.meta.dirname,
  bundle: true,
  format: "esm",
  // KaTeX lists each font in three formats, and every browser takes the first.
  loader: { ".svg": "text", ".woff2": "dataurl", ".woff": "empty", ".ttf": "empty" },
  target: ["es2022", "chrome111", "firefox115", "safari16.4"],
  logLevel: "warning",
};

const STATIC = "../exo_jupyter/static";

/** anywidget loads one module and one stylesheet, neither of which can import anything. */
async function widget(name, { define = {}, inputs = [] } = {}) {
  const stem = `${STATIC}/${name}`;
  const options = { entryPoints: [`${name}/index.ts`], outfile: `${stem}.js`, minify: true, metafile: true };
  const { metafile } = await build({ ...common, ...options, define });
  writeFileSync(`${stem}.licenses.txt`, licenses([...Object.keys(metafile.inputs), ...inputs]));
}

/** Each of its heavy parts is one module, with its stylesheet as an export. chat/parts.ts loads them. */
async function chat() {
  const [files, inputs] = [{}, []];
  rmSync(`${STATIC}/parts`, { recursive: true, force: true });
  mkdirSync(`${STATIC}/parts`, { recursive: true });
  for (const name of ["typeset", "highlight"]) {
    const options = { entryPoints: [`chat/${name}.ts`], outdir: "dist", minify: true, metafile: true };
    const { metafile, outputFiles } = await build({ ...common, ...options, write: false });
    const [code, css] = [".js", ".css"].map((kind) => outputFiles.find(({ path }) => path.endsWith(kind)));
    const text = `${code.text}export const css = ${JSON.stringify(css?.text ?? "")};\n`;
    files[name] = `${name}-${createHash("sha256").update(text).digest("hex").slice(0, 12)}.js`;
    writeFileSync(`${STATIC}/parts/${files[name]}`, text);
    inputs.push(...Object.keys(metafile.inputs));
  }
  await widget("chat", { define: { PART_FILES: JSON.stringify(files) }, inputs });
}

/** The packages that a bundle holds ask that their notices travel with it. */
function licenses(inputs) {
  const folders = new Set(inputs.flatMap((path) => path.match(/^.*node_modules\/(?:@[^/]+\/)?[^/]+/) ?? []));
  const notices = [...folders].sort().map((folder) => {
    const file = readdirSync(folder).find((each) => /^licen[cs]e/i.test(each));
    const text = file
      ? readFileSync(`${folder}/${file}`, "utf8")
      : JSON.parse(readFileSync(`${folder}/package.json`, "utf8")).license;
    return `${folder.split("node_modules/").at(-1)}\n\n${text.trim()}\n`;
  });
  return notices.join("\n\n");
}

/** JupyterLab's builder makes a prebuilt extension of the module, which takes these packages from its host. */
async function sidebar() {
  const external = ["@jupyterlab/*", "react"];
  await build({ ...common, entryPoints: ["sidebar/index.ts"], outfile: "dist/sidebar.js", external });
  const builder = "node_modules/@jupyter/builder/lib/build-labextension.js";
  const core = `${import.meta.dirname}/node_modules/@jupyterlab/core-meta/core.package.json`;
  execFileSync(process.execPath, [builder, "--core-package-file", core, "."], { stdio: "inherit" });
}

const parts = { chat, inspector: widget, sidebar };
const named = process.argv.slice(2);
for (const name of named.length ? named : Object.keys(parts)) {
  if (!Object.hasOwn(parts, name))
    throw new Error(`There is no ${name}. Name ${Object.keys(parts).join(", ")}.`);
  await parts[name](name);
}
