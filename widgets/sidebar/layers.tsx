/** Which rank holds which layers, of a running model or of a plan. */

import React, { type CSSProperties } from "react";
import { bytes, rankColour } from "../shared/format";
import { Fold, joined, pressable } from "./parts";
import type { Placed, PlannedHost } from "./types";

const MOST_TICKS = 64; // beyond that, layers are too thin to tell apart

interface Props<Rank> {
  ranks: Rank[];
  leftOut: PlannedHost[];
  remark?: (rank: Rank) => string;
  onChoose?: (rank: Rank) => unknown;
}

export function LayerMap<Rank extends Placed>({ ranks, leftOut, remark, onChoose }: Props<Rank>) {
  const [first] = ranks;
  // In a tensor split every rank has a slice of all layers, and so a band of its own.
  const bands = ranks.every(({ start }) => start === 0) ? ranks.map((rank) => [rank]) : [ranks];
  return (
    <div className="exo-layers">
      {first && (
        <div aria-hidden="true">
          <div className="exo-strip">
            {bands.map((band, index) => (
              <Band key={index} ranks={band} />
            ))}
          </div>
          <div className="exo-row exo-legend">
            <span className="exo-grow">rank and host</span>
            <span>{first.portion ? "heads" : "layers"}</span>
            <span className="exo-size">memory</span>
          </div>
        </div>
      )}
      <ul aria-label="Ranks">
        {ranks.map((rank) => (
          <li key={rank.rank}>
            <RankRow rank={rank} onChoose={onChoose && (() => onChoose(rank))} />
            {remark?.(rank) && <div className="exo-remark">{remark(rank)}</div>}
          </li>
        ))}
      </ul>
      {leftOut.map(({ host, left_out }) => (
        <Fold key={host} summary={`${host} holds no layers`} text={left_out} />
      ))}
    </div>
  );
}

function Band({ ranks }: { ranks: Placed[] }) {
  const ticks = (ranks.at(-1)?.stop ?? 0) <= MOST_TICKS;
  const [firstHead, lastHead] = ranks[0]?.portion?.heads ?? [0, 1];
  return (
    <div style={{ flexGrow: lastHead - firstHead }}>
      {ranks.flatMap(({ rank, start, stop }) =>
        Array.from({ length: ticks ? stop - start : 1 }, (_, index) => (
          <span
            key={start + index}
            style={{ flexGrow: ticks ? 1 : stop - start, background: rankColour(rank) }}
          />
        )),
      )}
    </div>
  );
}

function RankRow({ rank, onChoose }: { rank: Placed; onChoose?: () => unknown }) {
  const layers = range(rank.start, rank.stop);
  const heads = rank.portion && range(...rank.portion.heads);
  const memory = rank.memory ? bytes(rank.memory) : "";
  const summary = joined(
    `Rank ${rank.rank} on ${rank.host}`,
    `layers ${layers}`,
    heads && `heads ${heads}`,
    `${rank.engine} engine`,
    memory,
  );
  const cells = (
    <>
      <span className="exo-rank-number" style={{ "--exo-rank": rankColour(rank.rank) } as CSSProperties}>
        {rank.rank}
      </span>
      <span className="exo-grow">{rank.host}</span>
      <span>{heads ?? layers}</span>
      <span className="exo-size">{memory}</span>
    </>
  );
  const label = `${summary}. Show its log`;
  return onChoose ? (
    <button className="exo-row" title={label} aria-label={label} {...pressable({ onClick: onChoose })}>
      {cells}
    </button>
  ) : (
    <div className="exo-row" role="img" title={summary} aria-label={summary}>
      {cells}
    </div>
  );
}

function range(start: number, stop: number): string {
  return stop - start > 1 ? `${start}–${stop - 1}` : `${start}`;
}
