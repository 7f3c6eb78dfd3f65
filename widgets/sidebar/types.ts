/** What the server sends: the parts of protocol/{status,plans,cards}.py that the sidebar shows. */

export type Status = "loading" | "ready" | "restarting" | "failed" | "stopped";

export interface Placed {
  rank: number;
  host: string;
  start: number;
  stop: number;
  engine: string;
  memory: number;
  /** Only in a tensor split. */
  portion: { heads: [number, number] } | null;
}

export interface Rank extends Placed {
  pid: number | null;
  cache_bytes: number;
  stalled_seconds: number;
}

export interface Stage {
  label: string;
  activity: string;
  done: number;
  total: number;
  finished: boolean;
}

export interface Request {
  ticket: string;
  kind: string;
  owner: string;
  seconds: number;
  prefilled: number;
  prompt_tokens: number;
  tokens: number;
  max_tokens: number | null;
  paused: boolean;
  /** Of a map's prompts. */
  done: number;
  total: number;
}

export interface PlannedHost {
  host: string;
  left_out: string;
}

export interface Model {
  name: string;
  id: string;
  source: string;
  status: Status;
  error: string | null;
  model_type: string;
  n_layers: number;
  context: number;
  ranks: Rank[];
  stages: Stage[];
  restarts: number;
  last_loss: string | null;
  slowest_rank: number | null;
  left_out: PlannedHost[];
  running: Request[];
  more_running: number;
  tokens_per_second: number;
  generated_tokens: number;
  held_caches: number;
  bits: number | null;
  cache_bits: number | null;
  /** The source of its draft model. */
  draft: string | null;
  adapters: { name: string }[];
  /** While it loads, the id of the load whose name it will take. */
  replaces: string | null;
  action: "" | "restarting" | "unloading";
}

export interface Host {
  host: string;
  health: "checking" | "up" | "down" | "unwatched";
  saved: boolean;
  port: number | null;
  problem: string;
  platform: string;
  cores: number;
  gpu: boolean;
  total_memory: number;
  model_memory: number;
  usable_memory: number;
}

export interface NewHost {
  host: string;
  port?: number;
  python?: string;
}

interface FailureInfo {
  id: string;
  name: string;
  action: string;
  message: string;
  time: number;
  options: LoadOptions | null;
  has_log?: boolean;
}

/** As the page shows it. `isKept` says that the server has it, and so every tab. */
export type Failure = Omit<FailureInfo, "name" | "action"> & { title: string; isKept: boolean };

export interface Snapshot {
  models: Model[];
  hosts: Host[];
  failures: FailureInfo[];
  problem: string;
}

export interface Plan {
  n_layers: number;
  ranks: Placed[];
  hosts: PlannedHost[];
  context: number;
  tokens_per_second: number;
  problem: string;
  name_in_use: { id: string; same: boolean; differences: string[] } | null;
}

export interface Card {
  id: string;
  name: string;
  bytes: number | null;
  fits: boolean | null;
  shortfall: number;
  downloaded: boolean;
}

export interface Cache {
  kind: "handle" | "prefix";
  tokens: number;
  rank_bytes: number[];
  owner: string;
}

export interface LogLine {
  time: number;
  rank: number | null;
  text: string;
}

/** The body of a load. One that another client sent may have any of `exo.load`'s options, of any type. */
export interface LoadOptions {
  source: string;
  [option: string]: unknown;
}
