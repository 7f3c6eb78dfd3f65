/** A model's throughput and its requests. */

import { stopIcon } from "@jupyterlab/ui-components";
import React, { useContext } from "react";
import { counted } from "../shared/format";
import { type Actions, type ModelProps, useIsDoing } from "./actions";
import { MayAsk } from "./fetched";
import { grouped, IconButton, joined, Owner, Progress, rate } from "./parts";
import type { Request } from "./types";

export function Activity({ model, actions }: ModelProps) {
  const { running, more_running: more, tokens_per_second: speed, generated_tokens: total } = model;
  const isLive = useContext(MayAsk);
  const count = running.length + more;
  const word = !count ? "Idle" : !more && running.every(({ paused }) => paused) ? "Paused" : "Working";
  return (
    <div className="exo-activity">
      <div className="exo-row exo-throughput">
        <span className="exo-grow">
          {!isLive ? (
            "Activity unknown"
          ) : speed ? (
            <>
              <strong>{rate(speed)}</strong> tokens/s
            </>
          ) : (
            word
          )}
        </span>
        <span className="exo-muted">
          {count ? counted(count, "request") : total > 0 && `${counted(total, "token")} so far`}
        </span>
      </div>
      <ul aria-label="Requests">
        {running.map((request, index) => (
          <RequestRow key={request.ticket} request={request} number={index + 1} actions={actions} />
        ))}
      </ul>
      {more > 0 && <p className="exo-note">and {grouped(more)} more</p>}
    </div>
  );
}

function RequestRow({ request, number, actions }: { request: Request; number: number; actions: Actions }) {
  const { ticket, kind, owner } = request;
  const isCancelling = useIsDoing(actions, "cancel", ticket);
  const { done, total, words } = progressOf(request);
  const facts = joined(kind, isCancelling ? "cancelling" : request.paused && "paused", words);
  return (
    <li className="exo-request" data-ticket={ticket} data-kind={kind}>
      <div className="exo-grow">
        <div className="exo-row">
          <Owner owner={owner} />
          <span className="exo-muted">{duration(request.seconds)}</span>
        </div>
        <p className="exo-note">{facts}</p>
        <Progress label={`Request ${number}`} done={done} total={total} />
      </div>
      <IconButton
        icon={stopIcon}
        label={`Cancel request ${number}`}
        busy={isCancelling}
        onClick={() => actions.cancel(request)}
      />
    </li>
  );
}

function progressOf({ kind, done, total, prefilled, prompt_tokens, tokens, max_tokens }: Request) {
  if (kind === "map")
    return { done, total, words: `${grouped(done)}${total ? ` of ${grouped(total)}` : ""} done` };
  if (prefilled < prompt_tokens)
    return {
      done: prefilled,
      total: prompt_tokens,
      words: `read ${grouped(prefilled)} of ${grouped(prompt_tokens)}`,
    };
  return { done: tokens, total: max_tokens ?? 0, words: tokens && counted(tokens, "token") };
}

function duration(seconds: number): string {
  return seconds < 120 ? `${seconds} s` : `${Math.floor(seconds / 60)} min`;
}
