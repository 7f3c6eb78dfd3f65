/** What the kernel tells and is told. exo_jupyter/notebook/widgets/chat/ has the same shapes. */

export interface Call {
  id: string;
  source: string;
  error: string;
}

/** Null where the model gave no number. */
export type Probability = number | null;

/** Whole characters, and the probability of each token that they take. */
export type Cluster = [text: string, ...probabilities: Probability[]];

export interface Entry {
  role: string;
  text: string;
  reasoning: string;
  calls: Call[];
  clusters: Cluster[];
  /** Null if its tokens are not known. */
  tokenCount: number | null;
  /** Its clusters have to be asked for. */
  isFromFile: boolean;
  /** Of a tool's result: the call that it answers. */
  callId: string;
  ending: "length" | "cancelled" | "failed" | null;
  speed: number;
  isJson: boolean;
  remark: string;
}

export interface Status {
  model: string;
  context: number;
  used: number;
  revision: number;
  activity: "idle" | "reading" | "writing" | "calling" | "paused" | "restarting";
  prefill: [done: number, total: number];
  speed: number;
  /** Names the last turn. */
  turn: string;
  /** That turn failed before its first token, and has left the conversation. */
  isVoid: boolean;
  /** Of the running request, for the server's cancel route. */
  ticket: string;
  system: string;
  settings: Record<string, string>;
  /** Those of the last question's options that are no setting. */
  ownOptions: string[];
  canUndo: boolean;
  canRedo: boolean;
  leftOut: { turns: number; note: string } | null;
  notices: string[];
}

/** Some of the entries, from the start of a turn on. */
export interface Excerpt {
  number: number;
  first: number;
  earlierTurns: number;
  entries: Entry[];
}

export interface State extends Excerpt {
  status: Status;
}

export interface Delta {
  number: number;
  keep: number;
  patch?: {
    append: Record<string, string>;
    splice: Record<string, [start: number, items: unknown[]]>;
    set: Partial<Entry>;
  };
  add: Entry[];
  status: Partial<Status>;
}

export interface Choice {
  token: number;
  label: string;
  probability: Probability;
  isChosen: boolean;
  ends: boolean;
  refusal: string;
}

export interface Choices {
  /** The tokens that share the character. */
  members: { position: number; label: string; probability: Probability }[];
  choices: Choice[];
  /** Why none can be chosen. */
  refusal: string;
}

/** What begins a turn. */
export type Asking =
  | { kind: "send"; text: string }
  | { kind: "again"; turn: number; text?: string }
  | { kind: "branch"; entry: number; position: number; token: number };

/** What holds only for the state that the user saw. */
export type Action =
  | Asking
  | { kind: "clear" | "undo" | "redo" }
  | { kind: "alternatives"; entry: number; position: number }
  | { kind: "tokens"; entry: number };

export function applied(state: State, { number, keep, patch, add, status }: Delta): State {
  const entries = state.entries.slice(0, keep - state.first);
  if (patch) {
    const last: Record<string, unknown> = { ...entries.pop(), ...patch.set };
    for (const [name, more] of Object.entries(patch.append)) last[name] = (last[name] as string) + more;
    for (const [name, [start, items]] of Object.entries(patch.splice))
      last[name] = (last[name] as unknown[]).slice(0, start).concat(items);
    entries.push(last as unknown as Entry);
  }
  return { ...state, number, entries: entries.concat(add), status: { ...state.status, ...status } };
}
