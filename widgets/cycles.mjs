/** Fails if modules import each other in a cycle. Unlike in eslint's no-cycle, type-only imports count. */

import { relative } from "node:path";
import ts from "typescript";

const { config } = ts.readConfigFile("tsconfig.json", ts.sys.readFile);
const { fileNames, options } = ts.parseJsonConfigFileContent(config, ts.sys, process.cwd());

function importsOf(file) {
  return ts
    .preProcessFile(ts.sys.readFile(file))
    .importedFiles.map(({ fileName }) => ts.resolveModuleName(fileName, file, options, ts.sys))
    .map(({ resolvedModule }) => resolvedModule?.resolvedFileName)
    .filter((imported) => fileNames.includes(imported));
}

const visited = new Set();

function visit(file, path) {
  if (path.includes(file)) {
    const cycle = [...path.slice(path.indexOf(file)), file];
    console.error(`Import cycle: ${cycle.map((each) => relative(".", each)).join(" -> ")}`);
    process.exitCode = 1;
  } else if (!visited.has(file)) {
    visited.add(file);
    for (const imported of importsOf(file)) visit(imported, [...path, file]);
  }
}

for (const file of fileNames) visit(file, []);
