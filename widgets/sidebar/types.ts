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
  origin: "kernel" | "http";
  seconds: number;
  prefilled: number;
  prompt_tokens: number;
  tokens: number;
  max_tokens: number | null;
  paused: boolean;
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
  requests: number;
  restarts: number;
  last_loss: string | null;
  slowest_rank: number | null;
  left_out: PlannedHost[];
  running: Request[];
  tokens_per_second: number;
  generated_tokens: number;
  held_caches: number;
  bits: number | null;
  cache_bits: number | null;
}

export interface Host {
  host: string;
  health: "checking" | "up" | "down" | "unwatched";
  problem: string;
  platform: string;
  cores: number;
  gpu: boolean;
  total_memory: number;
  model_memory: number;
  usable_memory: number;
}

export interface Snapshot {
  models: Model[];
  hosts: Host[];
  problem: string;
}

export interface Plan {
  n_layers: number;
  ranks: Placed[];
  hosts: PlannedHost[];
  context: number;
  tokens_per_second: number;
  problem: string;
}

export interface Card {
  id: string;
  name: string;
  bytes: number | null;
  fits: boolean | null;
  shortfall: number;
}

export interface Cache {
  kind: "handle" | "prefix";
  tokens: number;
  rank_bytes: number[];
}

export interface LogLine {
  time: number;
  rank: number | null;
  text: string;
}

export interface LoadOptions {
  source: string;
  name?: string;
  hosts?: string[];
  ranks?: number;
  context?: number;
  bits?: number;
  cache_bits?: number;
  strategy?: string;
  replace?: boolean;
}
