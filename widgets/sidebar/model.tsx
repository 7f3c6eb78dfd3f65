/** One model: its state, its layers, and what can be done with it. */

import { checkIcon, closeIcon, codeIcon, listIcon, refreshIcon } from "@jupyterlab/ui-components";
import React from "react";
import { bytes, counted } from "../shared/format";
import type { ModelProps } from "./actions";
import { Caches } from "./caches";
import { LayerMap } from "./layers";
import { Button, Dot, Fold, grouped, Icon, IconButton, joined, Problem, Progress } from "./parts";
import { Activity } from "./requests";
import type { Model, Rank, Stage } from "./types";

const TONES = { loading: "busy", ready: "good", restarting: "warn", failed: "bad", stopped: "off" } as const;

export function ModelCard({ model, actions }: ModelProps) {
  const { status } = model;
  const facts = joined(
    model.n_layers && counted(model.n_layers, "layer"),
    status === "ready" && `${grouped(model.context)} context`,
    model.bits && `${model.bits}-bit`,
    model.cache_bits && `${model.cache_bits}-bit cache`,
  );
  return (
    <article className="exo-card" aria-label={model.name}>
      <div className="exo-card-head">
        <Dot tone={TONES[status]} />
        <h3 title={model.source}>{model.name}</h3>
      </div>
      <p className="exo-note exo-facts">
        <span role="status">{status}</span>
        {facts && ` · ${facts}`}
      </p>
      {model.ranks.length > 0 && (
        <LayerMap
          ranks={model.ranks}
          leftOut={model.left_out}
          remark={(rank) => remarkOn(rank, model)}
          onChoose={({ rank }) => actions.showLog(model, rank)}
        />
      )}
      <Trouble model={model} />
      {model.stages.length > 0 && <Stages stages={model.stages} />}
      {(status === "ready" || model.running.length > 0) && <Activity model={model} actions={actions} />}
      {status === "ready" && <Caches model={model} actions={actions} />}
      <Tools model={model} actions={actions} />
    </article>
  );
}

function Tools({ model, actions }: ModelProps) {
  const { name, status } = model;
  return (
    <div className="exo-tools">
      {status === "loading" && <Button onClick={() => actions.unload(model)}>Cancel load</Button>}
      {status === "failed" && <Button onClick={() => actions.restart(model)}>Load again</Button>}
      {(status === "ready" || status === "restarting") && (
        <Button onClick={() => actions.insertCode(model)}>
          <Icon icon={codeIcon} />
          Insert code
        </Button>
      )}
      <span className="exo-grow" />
      <IconButton icon={listIcon} label={`Show the log of ${name}`} onClick={() => actions.showLog(model)} />
      {status === "ready" && (
        <IconButton icon={refreshIcon} label={`Restart ${name}`} onClick={() => actions.restart(model)} />
      )}
      {status !== "loading" && (
        <IconButton icon={closeIcon} label={`Unload ${name}`} onClick={() => actions.unload(model)} />
      )}
    </div>
  );
}

function Trouble({ model }: { model: Model }) {
  if (model.error) return <Problem text={model.error} />;
  if (!model.last_loss) return null;
  const [headline = ""] = model.last_loss.split("\n");
  if (model.status === "restarting") return <Problem tone="warning" text={headline} />;
  return <Fold summary={counted(model.restarts, "restart")} text={`Last: ${headline}`} />;
}

function Stages({ stages }: { stages: Stage[] }) {
  return (
    <ul className="exo-stages" aria-label="Progress">
      {stages.map(({ label, activity, done, total, finished }) => (
        <li key={label}>
          <div className="exo-row" title={`${label}: ${activity}`}>
            <span>{label}</span>
            <span className="exo-grow exo-muted">{activity}</span>
            {finished && <Icon icon={checkIcon} />}
          </div>
          {!finished && <Progress label={label} done={done} total={total} />}
          {!finished && total > 0 && <div className="exo-note">{`${bytes(done)} of ${bytes(total)}`}</div>}
        </li>
      ))}
    </ul>
  );
}

function remarkOn({ rank, stalled_seconds }: Rank, model: Model): string {
  if (stalled_seconds) return `At one step for ${Math.round(stalled_seconds)} s`;
  return rank === model.slowest_rank ? "Holds the others up" : "";
}
