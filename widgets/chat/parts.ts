/** Loads the chat's heavy parts when they are first needed, once for each page. build.mjs makes them. */

import { h } from "../shared/dom";
import type { Link } from "../shared/link";
import { askServer } from "../shared/server";
import type * as Highlight from "./highlight";
import type * as Typeset from "./typeset";

interface Modules {
  highlight: typeof Highlight;
  typeset: typeof Typeset;
}
type Name = keyof Modules;

declare const PART_FILES: Record<Name, string>;

interface Part {
  fromServer: Promise<string | undefined>;
  loading?: Promise<void>;
  module?: unknown;
  users: ((module: never) => void)[];
}

export class Parts {
  #wanted = new Set<Name>();
  #asking = new Set<Name>();

  constructor(private readonly link: Link) {
    let wasConnected = link.isConnected;
    link.onChange(() => {
      if (link.isConnected && !wasConnected) for (const name of this.#wanted) void this.#load(name);
      wasConnected = link.isConnected;
    });
  }

  /** Calls `user` with the part: now if the page has it, or else when it comes. */
  use<Wanted extends Name>(name: Wanted, user: (module: Modules[Wanted]) => void): void {
    const part = partOf(name);
    if (part.module) return user(part.module as Modules[Wanted]);
    part.users.push(user);
    this.#wanted.add(name);
    void this.#load(name);
  }

  /** The server answers while a cell runs, and the kernel where the server lacks our extension. */
  async #load(name: Name): Promise<void> {
    const part = partOf(name);
    if (part.loading || this.#asking.has(name)) return;
    this.#asking.add(name);
    const fromKernel = () => this.link.call<string>({ kind: "part", file: PART_FILES[name] });
    const source = (await part.fromServer) ?? (await fromKernel().catch(() => undefined));
    this.#asking.delete(name);
    if (source) await (part.loading ??= install(part, source));
  }
}

/** Each chat is a module of its own, so they find the parts on the window. */
function partOf(name: Name): Part {
  const parts = ((window as { exoParts?: Record<string, Part> }).exoParts ??= {});
  return (parts[PART_FILES[name]] ??= {
    fromServer: askServer("GET", `parts/${PART_FILES[name]}`)
      .then((response) => response?.text())
      .catch(() => undefined),
    users: [],
  });
}

async function install(part: Part, source: string): Promise<void> {
  const url = URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
  const module = (await import(url)) as { css: string };
  URL.revokeObjectURL(url);
  document.head.append(h("style", {}, module.css));
  part.module = module;
  for (const user of part.users.splice(0)) user(module as never);
}
