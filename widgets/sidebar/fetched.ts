/** Asks the server for what a component shows, and asks again until it has an answer. */

import { createContext, useContext, useEffect, useRef, useState } from "react";
import type { ApiError } from "./api";

const RETRY_MS = 2000;

/** False while the connection is lost or the view is hidden. All is asked for again when that ends. */
export const MayAsk = createContext(true);

export interface Fetched<Value> {
  value?: Value;
  error?: ApiError;
  /** If so, `value` is the answer to an earlier question. */
  isPending: boolean;
  /** Also true while the same question is asked again. */
  isAsking: boolean;
}

interface Timing {
  delayMs?: number;
  repeatMs?: number;
  /** When it changes, the same question is asked again, and the last answer stands until the next. */
  version?: unknown;
}

/** `question` tells one from another. When it changes, the request that was open is given up. */
export function useFetched<Value>(
  ask: (signal: AbortSignal) => Promise<Value>,
  question: string,
  { delayMs = 0, repeatMs, version }: Timing = {},
): Fetched<Value> {
  const mayAsk = useContext(MayAsk);
  const [answer, setAnswer] = useState<{ question?: string; value?: Value; error?: ApiError }>({});
  const [isAsking, setAsking] = useState(false);
  const latest = useRef(ask);
  latest.current = ask;
  useEffect(() => {
    setAsking(mayAsk);
    if (!mayAsk) return;
    const asking = new AbortController();
    const run = async () => {
      const outcome: typeof answer = await latest.current(asking.signal).then(
        (value) => ({ value }),
        (error: ApiError) => ({ error }),
      );
      if (asking.signal.aborted) return;
      setAnswer((last) => ({
        question,
        value: last.question === question ? last.value : undefined,
        ...outcome,
      }));
      setAsking(false);
      const pause = outcome.error ? isPassing(outcome.error) && RETRY_MS : repeatMs;
      if (pause) timer = window.setTimeout(() => void run(), pause);
    };
    let timer = window.setTimeout(() => void run(), delayMs);
    return () => {
      window.clearTimeout(timer);
      asking.abort();
    };
  }, [question, version, repeatMs, mayAsk]);
  const isPending = answer.question !== question;
  return { value: answer.value, error: isPending ? undefined : answer.error, isPending, isAsking };
}

export function isPassing(error: ApiError): boolean {
  return error.isUnanswered || error.status === 503;
}
