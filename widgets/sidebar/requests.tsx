/** A model's throughput and its requests. */

import { stopIcon } from "@jupyterlab/ui-components";
import React from "react";
import { counted } from "../shared/format";
import type { ModelProps } from "./actions";
import { grouped, IconButton, joined, Progress, rate } from "./parts";
import type { Request } from "./types";

const MOST_LISTED = 20; // by the server

export function Activity({ model, actions }: ModelProps) {
  const { running, tokens_per_second: speed, generated_tokens: total } = model;
  const count = running.length < MOST_LISTED ? running.length : model.requests;
  const isPaused = count === running.length && running.every(({ paused }) => paused);
  return (
    <div className="exo-activity">
      <div className="exo-row exo-throughput">
        <span className="exo-grow">
          {speed ? (
            <>
              <strong>{rate(speed)}</strong> tokens/s
            </>
          ) : count ? (
            isPaused ? (
              "Paused"
            ) : (
              "Working"
            )
          ) : (
            "Idle"
          )}
        </span>
        <span className="exo-muted">
          {count ? counted(count, "request") : total > 0 && `${counted(total, "token")} so far`}
        </span>
      </div>
      <ul aria-label="Requests">
        {running.map((request, index) => (
          <RequestRow
            key={request.ticket}
            request={request}
            number={index + 1}
            onCancel={() => actions.cancel(request.ticket)}
          />
        ))}
      </ul>
      {count > running.length && <p className="exo-note">and {grouped(count - running.length)} more</p>}
    </div>
  );
}

function RequestRow({
  request,
  number,
  onCancel,
}: {
  request: Request;
  number: number;
  onCancel: () => unknown;
}) {
  const { prefilled, prompt_tokens, tokens, max_tokens } = request;
  const isReading = prefilled < prompt_tokens;
  const [done, total] = isReading ? [prefilled, prompt_tokens] : [tokens, max_tokens ?? 0];
  const state = isReading
    ? `read ${grouped(done)} of ${grouped(total)}`
    : tokens
      ? counted(tokens, "token")
      : "";
  return (
    <li className="exo-request">
      <div className="exo-grow">
        <div className="exo-row">
          <span className="exo-grow">{request.origin === "http" ? "HTTP" : request.kind}</span>
          <span className="exo-muted">
            {joined(request.paused && "paused", state, duration(request.seconds))}
          </span>
        </div>
        <Progress label={`Request ${number}`} done={done} total={total} />
      </div>
      <IconButton icon={stopIcon} label={`Cancel request ${number}`} onClick={onCancel} />
    </li>
  );
}

function duration(seconds: number): string {
  return seconds < 120 ? `${seconds} s` : `${Math.floor(seconds / 60)} min`;
}
