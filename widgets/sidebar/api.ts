/** The routes under exo/api. Every call ends: with an answer, at its time limit, or with the connection. */

import { ServerConnection } from "@jupyterlab/services";
import type { Model } from "./types";

const LIMIT_MS = 20_000;
/** For calls that log in to hosts, or ask the Hub. */
export const LONG_LIMIT_MS = 180_000;

export class ApiError extends Error {
  /** `status` is 0 if no answer came. `failure` is the id under which the server keeps it, if it does. */
  constructor(
    message: string,
    readonly status: number,
    readonly code?: string,
    readonly failure?: string,
  ) {
    super(message);
  }

  /** If so, the server may or may not have done what was asked. 502 and 504 come from a proxy. */
  get isUnanswered(): boolean {
    return [0, 502, 504].includes(this.status);
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** With the id, the server acts on this load or on none. */
export function modelPath({ name, id }: Pick<Model, "name" | "id">, part?: string): string {
  return `models/${encodeURIComponent(name)}${part ? `/${part}` : ""}?id=${encodeURIComponent(id)}`;
}

export interface CallOptions {
  method?: "GET" | "POST" | "DELETE";
  body?: object;
  signal?: AbortSignal;
  limitMs?: number;
}

export class Api {
  private readonly open = new Set<() => void>();
  readonly url: string;

  constructor(private readonly settings: ServerConnection.ISettings) {
    this.url = `${settings.baseUrl.replace(/\/?$/, "/")}exo/api/`;
  }

  async call<Result>(path: string, options: CallOptions = {}): Promise<Result> {
    const { method = "GET", body, signal, limitMs = LIMIT_MS } = options;
    const calling = new AbortController();
    const end = () => calling.abort();
    const timer = window.setTimeout(end, limitMs);
    signal?.addEventListener("abort", end);
    this.open.add(end);
    try {
      const init = { method, signal: calling.signal, body: body && JSON.stringify(body) };
      const response = await ServerConnection.makeRequest(this.url + path, init, this.settings);
      if (!response.ok) throw await refusal(response);
      return (response.status === 204 ? undefined : await response.json()) as Result;
    } catch (error) {
      throw error instanceof ApiError ? error : new ApiError("The Jupyter server does not answer.", 0);
    } finally {
      window.clearTimeout(timer);
      signal?.removeEventListener("abort", end);
      this.open.delete(end);
    }
  }

  /** Gives up the open calls, which would otherwise hold the few connections that a browser allows. */
  hangUp(): void {
    for (const end of this.open) end();
  }

  events(watchesHosts: boolean): WebSocket {
    const { wsUrl, token, appendToken } = this.settings;
    const query = new URLSearchParams({ heartbeat: "1", hosts: watchesHosts ? "1" : "0" });
    if (appendToken && token) query.set("token", token);
    return new this.settings.WebSocket(`${wsUrl.replace(/\/?$/, "/")}exo/api/events?${query}`);
  }
}

async function refusal(response: Response): Promise<ApiError> {
  const { status, statusText } = response;
  if (status === 403)
    return new ApiError(
      "The server does not allow this. If your log-in has expired, reload the page.",
      status,
    );
  const body = (await response.json().catch(() => null)) as Record<string, string | null> | null;
  const message = body?.message ?? `The server answered ${status} ${statusText}.`;
  return new ApiError(message, status, body?.code ?? undefined, body?.failure ?? undefined);
}
