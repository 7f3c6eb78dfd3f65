/** One model: its state, its layers, and what can be done with it. */

import { checkIcon, closeIcon, codeIcon, listIcon, refreshIcon } from "@jupyterlab/ui-components";
import React from "react";
import { bytes, counted } from "../shared/format";
import { type ModelProps, useIsDoing } from "./actions";
import { Caches } from "./caches";
import { LayerMap } from "./layers";
import { Button, Dot, Fold, grouped, Icon, IconButton, joined, Problem, Progress } from "./parts";
import { Activity } from "./requests";
import type { Model, Rank, Stage } from "./types";

const TONES = {
  loading: "busy",
  ready: "good",
  restarting: "warn",
  failed: "bad",
  stopped: "off",
  unloading: "busy",
} as const;

export function ModelCard({ model, actions }: ModelProps) {
  const { status } = model;
  const isUnloading = useIsDoing(actions, "unload", model.id);
  const isRestarting = useIsDoing(actions, "restart", model.id);
  const action = model.action || (isUnloading && "unloading") || (isRestarting && "restarting") || "";
  const facts = joined(
    model.replaces ? "replaces the one above" : model.n_layers && counted(model.n_layers, "layer"),
    status === "ready" && `${grouped(model.context)} context`,
    model.bits && `${model.bits}-bit`,
    model.cache_bits && `${model.cache_bits}-bit cache`,
    model.draft && `draft ${model.draft.split("/").pop()}`,
    model.adapters.length && counted(model.adapters.length, "adapter"),
  );
  return (
    <article
      className="exo-card"
      aria-label={model.replaces ? `Replacement of ${model.name}` : model.name}
      tabIndex={-1}
      data-id={model.id}
      data-name={model.name}
      data-status={status}
      data-action={action}
    >
      <div className="exo-card-head">
        <Dot tone={TONES[action || status]} />
        <h3 title={model.source}>{model.name}</h3>
      </div>
      <p className="exo-note exo-facts">
        <span role="status">{action || status}</span>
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
      {!model.stages.length && (action || status === "loading") && (
        <Progress label={action || status} done={0} total={0} />
      )}
      {(status === "ready" || model.running.length > 0) && <Activity model={model} actions={actions} />}
      {status === "ready" && <Caches model={model} actions={actions} />}
      <Tools model={model} actions={actions} action={action} />
    </article>
  );
}

/** Stands for a load from the click until the server lists it. */
export function AskedCard({ name }: { name: string }) {
  return (
    <div className="exo-card">
      <div className="exo-card-head">
        <Dot tone="busy" />
        <h3>{name}</h3>
      </div>
      <p className="exo-note exo-facts">asking the server</p>
      <Progress label={`Asking to load ${name}`} done={0} total={0} />
    </div>
  );
}

function Tools({ model, actions, action }: ModelProps & Pick<Model, "action">) {
  const { name, status } = model;
  const isInserting = useIsDoing(actions, "insert", model.id);
  const isLeaving = action === "unloading";
  const unload = { busy: isLeaving, onClick: () => actions.unload(model) };
  const restart = { busy: action !== "", onClick: () => actions.restart(model) };
  return (
    <div className="exo-tools">
      {status === "loading" && <Button {...unload}>Cancel load</Button>}
      {status === "failed" && <Button {...restart}>Load again</Button>}
      {(status === "ready" || status === "restarting") && (
        <Button busy={isInserting || isLeaving} onClick={() => actions.insertCode(model)}>
          <Icon icon={codeIcon} />
          Insert code
        </Button>
      )}
      <span className="exo-grow" />
      <IconButton icon={listIcon} label={`Show the log of ${name}`} onClick={() => actions.showLog(model)} />
      {(status === "ready" || status === "restarting") && (
        <IconButton
          icon={refreshIcon}
          label={`Restart ${name}`}
          {...restart}
          busy={restart.busy || status !== "ready"}
        />
      )}
      {status !== "loading" && <IconButton icon={closeIcon} label={`Unload ${name}`} {...unload} />}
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
          <div className="exo-row">
            <span title={label}>{label}</span>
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
