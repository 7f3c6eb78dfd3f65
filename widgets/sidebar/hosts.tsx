/** The hosts, with their health and memory. */

import { addIcon, closeIcon, refreshIcon } from "@jupyterlab/ui-components";
import React, { useState } from "react";
import { bytes, counted } from "../shared/format";
import { type Actions, useIsDoing } from "./actions";
import { useOpener } from "./focus";
import { HostForm } from "./host_form";
import { Dot, IconButton, joined, Problem, Progress, Prose, Section } from "./parts";
import type { Host, Snapshot } from "./types";

const HEALTH = {
  checking: ["busy", "checking"],
  up: ["good", "up"],
  down: ["bad", "cannot be used"],
  unwatched: ["off", "not saved"],
} as const;

export function Hosts({ snapshot: { hosts, problem }, actions }: { snapshot: Snapshot; actions: Actions }) {
  const [isAdding, setAdding] = useState(false);
  const isChecking = useIsDoing(actions, "check", "");
  const opener = useOpener(isAdding);
  const tools = (
    <>
      <IconButton
        icon={refreshIcon}
        label="Check the hosts now"
        busy={isChecking}
        onClick={() => actions.checkHost()}
      />
      <span ref={opener}>
        <IconButton
          icon={addIcon}
          label="Add a host"
          expanded={isAdding}
          onClick={() => setAdding(!isAdding)}
        />
      </span>
    </>
  );
  return (
    <Section title="Hosts" tools={tools}>
      {isAdding && <HostForm actions={actions} onClose={() => setAdding(false)} />}
      {hosts.map((host) => (
        <HostCard key={host.host} host={host} actions={actions} checksAll={isChecking} />
      ))}
      <div className="exo-aside">
        {problem && <Problem text={problem} />}
        {!problem && hosts.length === 1 && !isAdding && (
          <p className="exo-note">To use more machines, add any that you can reach with ssh.</p>
        )}
      </div>
    </Section>
  );
}

function HostCard({ host, actions, checksAll }: { host: Host; actions: Actions; checksAll: boolean }) {
  const name = host.host;
  const isWatched = host.health !== "unwatched";
  const isAsked = useIsDoing(actions, "check", name) || (checksAll && isWatched);
  const isRemoving = useIsDoing(actions, "remove", name);
  const health = isAsked ? "checking" : host.health;
  const [tone, word] = HEALTH[health];
  const facts = joined(
    host.port && `port ${host.port}`,
    host.platform,
    host.cores && counted(host.cores, "core"),
    host.gpu && "GPU",
    host.total_memory && bytes(host.total_memory),
  );
  return (
    <article className="exo-card" aria-label={name} tabIndex={-1} data-host={name} data-health={health}>
      <div className="exo-card-head">
        <Dot tone={tone} />
        <h3>{name}</h3>
        <span className="exo-head-tools">
          {host.saved && (
            <IconButton
              icon={closeIcon}
              label={`Remove ${name}`}
              busy={isRemoving}
              onClick={() => actions.removeHost(name)}
            />
          )}
          {isWatched && (
            <IconButton
              icon={refreshIcon}
              label={`Check ${name}`}
              busy={health === "checking"}
              onClick={() => actions.checkHost(name)}
            />
          )}
        </span>
      </div>
      <p className="exo-note exo-facts">
        <span role="status">{word}</span>
        {facts && ` · ${facts}`}
      </p>
      {health === "checking" && !host.total_memory && (
        <Progress label={`Checking ${name}`} done={0} total={0} />
      )}
      {host.total_memory > 0 && <Memory host={host} />}
      {!host.total_memory && host.model_memory > 0 && (
        <p className="exo-note">Models hold {bytes(host.model_memory)}.</p>
      )}
      {host.problem && (
        <p className="exo-note">
          <Prose text={host.problem} />
        </p>
      )}
    </article>
  );
}

function Memory({
  host: { total_memory: total, model_memory: models, usable_memory: free },
}: {
  host: Host;
}) {
  const parts = [
    ["models", models, "What the ranks hold"],
    [
      "other",
      Math.max(0, total - models - free),
      "Other programs, and what is set aside for caches and the system",
    ],
    ["free", free, "What another model could take"],
  ] as const;
  return (
    <div className="exo-memory">
      <div className="exo-meter" aria-hidden="true">
        {parts.map(
          ([name, size]) =>
            size > 0 && <span key={name} className={`exo-memory-${name}`} style={{ flexGrow: size / 1e3 }} />,
        )}
      </div>
      <ul className="exo-note" aria-label="Memory">
        {parts.map(
          ([name, size, meaning]) =>
            (size > 0 || name === "free") && (
              <li key={name} title={meaning}>
                <span className={`exo-swatch exo-memory-${name}`} />
                {bytes(size)} {name}
              </li>
            ),
        )}
      </ul>
    </div>
  );
}
