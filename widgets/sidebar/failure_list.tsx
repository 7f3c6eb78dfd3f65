/** The failures, each with its own log, until they are dismissed. */

import { clearIcon } from "@jupyterlab/ui-components";
import React, { useContext, useEffect, useRef } from "react";
import { type Actions, useIsDoing } from "./actions";
import { MayAsk } from "./fetched";
import { Button, IconButton, Problem, Section } from "./parts";
import { useStore } from "./store";
import type { Failure } from "./types";

export function FailureList({ actions }: { actions: Actions }) {
  const failures = useStore(actions.failures.all);
  const isLive = useContext(MayAsk);
  const list = useRef<HTMLUListElement>(null);
  const newest = failures.find(({ isKept }) => !isKept)?.id;
  // Only refusals, which follow a click at once. Others must not move what the user is working on.
  useEffect(() => {
    list.current?.querySelector(`[data-id="${newest}"]`)?.scrollIntoView({ block: "nearest" });
  }, [newest]);
  if (!failures.length) return null;
  const dismissAll = () => failures.map((failure) => actions.dismiss(failure));
  return (
    <Section
      title="Failures"
      tools={
        failures.length > 1 && (
          <IconButton icon={clearIcon} label="Dismiss all" disabled={!isLive} onClick={dismissAll} />
        )
      }
    >
      <ul className="exo-failures" ref={list}>
        {failures.map((failure) => (
          <Row key={failure.id} failure={failure} actions={actions} isLive={isLive} />
        ))}
      </ul>
    </Section>
  );
}

function Row({ failure, actions, isLive }: { failure: Failure; actions: Actions; isLive: boolean }) {
  const { id, title, message, options, has_log, isKept } = failure;
  const isLeaving = useIsDoing(actions, "dismiss", id);
  return (
    <li data-id={id} data-kept={isKept}>
      <Problem title={title} aside={when(failure.time)} text={message}>
        {options && (
          <Button disabled={!isLive} onClick={() => actions.openForm(options)}>
            Edit
          </Button>
        )}
        {has_log && (
          <Button disabled={!isLive} onClick={() => actions.showFailureLog(failure)}>
            Show log
          </Button>
        )}
        <Button disabled={isKept && !isLive} busy={isLeaving} onClick={() => actions.dismiss(failure)}>
          Dismiss
        </Button>
      </Problem>
    </li>
  );
}

function when(seconds: number): string {
  const date = new Date(1000 * seconds);
  const time = date.toTimeString().slice(0, 5);
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString("en-US", { month: "short", day: "numeric" })}, ${time}`;
}
