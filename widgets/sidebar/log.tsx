/** A model's log, in a dialog: Notebook 7 has no room for another document. */

import { Dialog } from "@jupyterlab/apputils";
import React, { useEffect, useLayoutEffect, useRef, useState } from "react";
import { CURRENT, type Liveness } from "../shared/liveness";
import type { Api } from "./api";
import { Banner } from "./banner";
import { openDialog } from "./dialogs";
import type { Feed } from "./feed";
import { isPassing, MayAsk, useFetched } from "./fetched";
import { useStore } from "./store";
import type { LogLine } from "./types";

const REPEAT_MS = 1500;

interface Source {
  title: string;
  path: string;
  /** The id of the load that still writes it, if one does. */
  load?: string;
  rank?: number;
}

interface Props extends Source {
  api: Api;
  feed: Feed;
}

export async function showLog({ api, feed }: { api: Api; feed: Feed }, source: Source): Promise<void> {
  if (feed.liveness.get().state === "disconnected") feed.reconnect(); // a hidden panel seldom tries
  const body = <WhileConnected api={api} feed={feed} {...source} />;
  const buttons = [Dialog.okButton({ label: "Close" })];
  await openDialog({ title: source.title, body, buttons, focusNodeSelector: "[role=log]" });
}

function WhileConnected(props: Props) {
  return (
    <MayAsk.Provider value={useStore(props.feed.liveness).state !== "disconnected"}>
      <Log {...props} />
    </MayAsk.Provider>
  );
}

function Log({ api, feed, path, load, rank }: Props) {
  const first = rank === undefined ? "" : authorOf(rank);
  const [author, setAuthor] = useState(first);
  const connection = useStore(feed.liveness);
  const isRunning = useStore(feed.snapshot)?.models.some(({ id }) => id === load);
  const ask = (signal: AbortSignal) => api.call<{ lines: LogLine[] }>(path, { signal });
  const { value, error, isAsking } = useFetched(ask, path, { repeatMs: isRunning ? REPEAT_MS : undefined });
  let liveness: Liveness = CURRENT;
  if (connection.state === "disconnected") liveness = connection;
  else if (error) liveness = { state: isPassing(error) ? "disconnected" : "gone", note: error.message };
  else if (isAsking || !value) liveness = { state: "updating", note: "Reading the log…" };
  else if (load && !isRunning) liveness = { state: "gone", note: "This model was unloaded or replaced." };
  const lines = value?.lines ?? [];
  const ranks = [...new Set(lines.map(({ rank }) => rank))].sort((a, b) => (a ?? -1) - (b ?? -1));
  const authors = new Set([...ranks.map(authorOf), first].filter(Boolean));
  return (
    <div className="exo exo-log" data-liveness={liveness.state}>
      <Banner liveness={liveness} />
      <label>
        Show
        <select className="exo-field" value={author} onChange={({ target }) => setAuthor(target.value)}>
          <option value="">everything</option>
          {[...authors].map((each) => (
            <option key={each}>{each}</option>
          ))}
        </select>
      </label>
      <Lines lines={lines.filter(({ rank }) => !author || authorOf(rank) === author)} />
    </div>
  );
}

/** It follows the end, unless the reader has scrolled away from it. */
function Lines({ lines }: { lines: LogLine[] }) {
  const box = useRef<HTMLDivElement>(null);
  const isAtEnd = useRef(true);
  // The dialog itself moves the focus only once the page is idle, and until then ignores Escape.
  // After a click, React renders this before the dialog is in the page.
  useEffect(() => {
    const timer = setTimeout(() => box.current?.focus());
    return () => clearTimeout(timer);
  }, []);
  useLayoutEffect(() => {
    if (isAtEnd.current) box.current?.scrollTo(0, box.current.scrollHeight);
  });
  return (
    <div
      ref={box}
      role="log"
      aria-label="Lines"
      tabIndex={0}
      onScroll={({ currentTarget: { scrollTop, clientHeight, scrollHeight } }) => {
        isAtEnd.current = scrollTop + clientHeight > scrollHeight - 8;
      }}
    >
      {lines.map(({ time, rank, text }, index) => (
        <div key={index}>
          <span className="exo-muted">{`${new Date(1000 * time).toTimeString().slice(0, 8)}  ${authorOf(rank).padEnd(8)} `}</span>
          <span>{text}</span>
        </div>
      ))}
    </div>
  );
}

function authorOf(rank: number | null): string {
  return rank === null ? "manager" : `rank ${rank}`;
}
