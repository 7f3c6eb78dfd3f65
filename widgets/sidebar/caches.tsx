/** A model's caches. Only the ranks know the details, so they are asked only while the list is open. */

import { caretDownIcon, caretRightIcon } from "@jupyterlab/ui-components";
import React, { memo, useState } from "react";
import { bytes, counted } from "../shared/format";
import { type ModelProps, useIsDoing } from "./actions";
import { modelPath } from "./api";
import { useFetched } from "./fetched";
import { Button, grouped, Icon, joined, Owner, pressable, Problem } from "./parts";
import type { Cache } from "./types";

const BUSY_REPEAT_MS = 2000;

export function Caches({ model, actions }: ModelProps) {
  const [isOpen, setOpen] = useState(false);
  const total = sum(model.ranks.map((rank) => rank.cache_bytes));
  const held = model.held_caches;
  return (
    <div className="exo-caches">
      <button className="exo-row" aria-expanded={isOpen} {...pressable({ onClick: () => setOpen(!isOpen) })}>
        <Icon icon={isOpen ? caretDownIcon : caretRightIcon} />
        <span className="exo-grow">Caches</span>
        <span className="exo-muted">
          {joined(held && `${grouped(held)} held`, total && bytes(total)) || "none"}
        </span>
      </button>
      {isOpen && <CacheList model={model} actions={actions} total={total} />}
    </div>
  );
}

function CacheList({ model, actions, total }: ModelProps & { total: number }) {
  const isBusy = model.running.length > 0;
  // Sizes come with heartbeats, and so miss a prefix that is made and cleared between two.
  const [clearings, setClearings] = useState(0);
  const clear = () => actions.clearPrefixes(model).then(() => setClearings((count) => count + 1));
  const isClearing = useIsDoing(actions, "clear", model.id);
  const version = [clearings, ...(isBusy ? [] : [total, model.held_caches, model.generated_tokens])].join();
  const { value, error, isAsking } = useFetched(
    (signal) => actions.api.call<{ caches: Cache[] }>(modelPath(model, "caches"), { signal }),
    model.id,
    { repeatMs: isBusy ? BUSY_REPEAT_MS : undefined, version },
  );
  if (error) return <Problem tone="warning" text={error.message} />;
  if (!value) return <p className="exo-note">Asking the ranks…</p>;
  const { caches } = value;
  if (!caches.length)
    return <p className="exo-note">A finished reply leaves its prefix here, for the next one to reuse.</p>;
  return (
    <>
      <ul aria-label="Caches" aria-busy={isAsking} tabIndex={0}>
        <Rows caches={caches} />
      </ul>
      {caches.some(({ kind }) => kind === "prefix") && (
        <Button busy={isClearing} onClick={clear}>
          Clear prefixes
        </Button>
      )}
    </>
  );
}

/** There may be thousands, and the card around them is drawn four times a second. */
const Rows = memo(({ caches }: { caches: Cache[] }) => (
  <>
    {caches.map(({ kind, tokens, rank_bytes, owner }, index) => (
      <li key={index} className="exo-row" data-kind={kind}>
        <Owner owner={kind === "handle" ? owner || "held" : "prefix"} />
        <span className="exo-muted">{counted(tokens, "token")}</span>
        <span className="exo-size">{bytes(sum(rank_bytes))}</span>
      </li>
    ))}
  </>
));

function sum(values: number[]): number {
  return values.reduce((total, value) => total + value, 0);
}
