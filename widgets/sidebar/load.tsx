/** The form that loads a model, with a preview of the plan. */

import React, { type FormEvent, useEffect, useRef, useState } from "react";
import type { Actions } from "./actions";
import { LONG_LIMIT_MS } from "./api";
import { useFetched } from "./fetched";
import { Button, Problem, Progress, Submit } from "./parts";
import { Picker } from "./picker";
import { Preview } from "./preview";
import { useRoomChange } from "./room";
import type { Card, Host, LoadOptions, Plan, Snapshot } from "./types";

const TYPING_MS = 400; // a plan starts processes on every host, so it waits for a pause
const FIELDS = ["name", "ranks", "context", "bits", "cache_bits", "strategy", "draft"] as const;
type Field = (typeof FIELDS)[number];

interface Props {
  initial: LoadOptions;
  snapshot: Snapshot;
  actions: Actions;
  onClose: () => void;
}

export function LoadForm({ initial, snapshot, actions, onClose }: Props) {
  const { api } = actions;
  const [source, setSource] = useState({ text: initial.source, isChosen: initial.source !== "" });
  const [fields, setFields] = useState(() => fieldsOf(initial));
  const [others, setOthers] = useState(() => othersOf(initial));
  // Null stands for all, also those that are saved later.
  const [ticked, setTicked] = useState(Array.isArray(initial.hosts) ? (initial.hosts as string[]) : null);
  const text = source.text.trim();
  const options: LoadOptions = {
    ...others,
    source: text,
    name: fields.name.trim() || undefined,
    ranks: numeric(fields.ranks),
    context: numeric(fields.context),
    bits: numeric(fields.bits),
    cache_bits: numeric(fields.cache_bits),
    strategy: fields.strategy || undefined,
    draft: fields.draft.trim() || undefined,
    hosts: ticked ?? others.hosts,
  };
  const hasNoHost = ticked?.length === 0;
  const isComplete = source.isChosen && !hasNoHost;

  const [version, setVersion] = useState(0);
  const catalog = useFetched(
    (signal) =>
      api.call<{ cards: Card[]; problems: string[] }>("catalog", { signal, limitMs: LONG_LIMIT_MS }),
    "",
    { version },
  );
  const plan = useFetched(
    async (signal) =>
      isComplete
        ? api.call<Plan>("plan", { method: "POST", body: options, signal, limitMs: LONG_LIMIT_MS })
        : undefined,
    isComplete ? JSON.stringify(options) : "",
    { delayMs: TYPING_MS, version },
  );
  const isAsking = catalog.isAsking || plan.isAsking;
  useRoomChange(snapshot, { isAsking, isShort: Boolean(plan.value?.problem) }, () =>
    setVersion((last) => last + 1),
  );

  const cards = catalog.value?.cards ?? [];
  const usualName =
    (cards.find(({ name }) => name === text.toLowerCase())?.id ?? text).split("/").findLast(Boolean) ?? "";
  const inUse = plan.isPending || plan.error ? null : plan.value?.name_in_use;
  const holder = snapshot.models.find(({ id }) => id === inUse?.id);
  const rival = inUse?.same ? undefined : holder;
  const choose = (chosen: string) => setSource({ text: chosen, isChosen: chosen.trim() !== "" });
  const submit = (event: FormEvent) => {
    event.preventDefault();
    void actions.load(options, holder?.name ?? (fields.name.trim() || usualName), rival);
  };
  const form = useRef<HTMLFormElement>(null);
  useEffect(() => {
    form.current?.scrollIntoView({ block: "nearest" });
  }, []);

  const field = (label: string, key: Field, placeholder: string, min?: number) => (
    <label>
      {label}
      <input
        className="exo-field"
        type={min ? "number" : "text"}
        min={min}
        placeholder={placeholder}
        value={fields[key]}
        onFocus={() => choose(source.text)}
        onChange={({ target }) => setFields({ ...fields, [key]: target.value })}
      />
    </label>
  );
  const menu = (label: string, key: Field, choices: [value: string, words: string][]) => (
    <label>
      {label}
      <select
        className="exo-field"
        value={fields[key]}
        onFocus={() => choose(source.text)}
        onChange={({ target }) => setFields({ ...fields, [key]: target.value })}
      >
        {choices.map(([value, words]) => (
          <option key={value} value={value}>
            {words}
          </option>
        ))}
        {!choices.some(([value]) => value === fields[key]) && <option>{fields[key]}</option>}
      </select>
    </label>
  );
  return (
    <form
      ref={form}
      className="exo-card exo-form"
      aria-label="Load a model"
      onSubmit={submit}
      onKeyDown={({ key }) => key === "Escape" && onClose()}
    >
      <Picker
        cards={cards}
        {...source}
        onType={(typed) => setSource({ text: typed, isChosen: false })}
        onChoose={choose}
      />
      {catalog.isPending && !source.isChosen && <Progress label="Reading the catalog" done={0} total={0} />}
      {[catalog.error?.message, ...(catalog.value?.problems ?? [])].map(
        (problem) => problem && <Problem key={problem} tone="warning" text={problem} />,
      )}
      <div className="exo-pair">
        {field("Ranks", "ranks", "auto", 1)}
        {field("Context", "context", "auto", 8)}
      </div>
      <div className="exo-pair">
        {menu("Split", "strategy", [
          ["", "pipeline"],
          ["tensor", "tensor"],
        ])}
        {menu("Weights", "bits", [
          ["", "as stored"],
          ["8", "8 bits"],
          ["4", "4 bits"],
        ])}
      </div>
      <div className="exo-pair">
        {field("Name", "name", (source.isChosen && usualName) || "auto")}
        {menu("KV cache", "cache_bits", [
          ["", "full"],
          ["16", "16 bits"],
          ["8", "8 bits"],
        ])}
      </div>
      {field("Draft model", "draft", "none")}
      {!("hosts" in others) && <HostChoice hosts={snapshot.hosts} ticked={ticked} onChange={setTicked} />}
      {Object.keys(others).length > 0 && (
        <div className="exo-others">
          <p className="exo-note exo-grow">
            Also{" "}
            {Object.entries(others)
              .map(([key, value]) => `${key}=${JSON.stringify(value)}`)
              .join(", ")}
          </p>
          <Button onClick={() => setOthers({})}>Leave out</Button>
        </div>
      )}
      {hasNoHost && <Problem tone="warning" text="Tick at least one host to run the model on." />}
      {isComplete && <Preview plan={plan} holder={holder} />}
      <div className="exo-buttons">
        <Submit disabled={hasNoHost}>{rival ? "Replace…" : "Load"}</Submit>
        <Button onClick={onClose}>Cancel</Button>
      </div>
    </form>
  );
}

interface HostChoiceProps {
  hosts: Host[];
  ticked: string[] | null;
  onChange: (ticked: string[] | null) => void;
}

function HostChoice({ hosts, ticked, onChange }: HostChoiceProps) {
  const listed = hosts.filter(({ health }) => health !== "unwatched").map(({ host }) => host);
  const offered = [...new Set([...listed, ...(ticked ?? [])])];
  if (offered.length < 2 && !ticked) return null;
  const isTicked = (host: string) => ticked?.includes(host) ?? true;
  const toggle = (host: string) => {
    const next = offered.filter((each) => isTicked(each) !== (each === host));
    onChange(next.join() === listed.join() ? null : next);
  };
  const remark = (host: string) =>
    !listed.includes(host)
      ? "not saved"
      : hosts.some((each) => each.host === host && each.health === "down") && "cannot be used";
  return (
    <fieldset>
      <legend>Hosts</legend>
      {offered.map((host) => (
        <label key={host}>
          <input type="checkbox" aria-label={host} checked={isTicked(host)} onChange={() => toggle(host)} />
          <span className="exo-grow">{host}</span>
          <span className="exo-note">{remark(host)}</span>
        </label>
      ))}
    </fieldset>
  );
}

function fieldsOf(initial: LoadOptions): Record<Field, string> {
  const entries = FIELDS.map((key) => [key, `${(initial[key] as string | number | null) ?? ""}`]);
  const fields = Object.fromEntries(entries) as Record<Field, string>;
  return { ...fields, strategy: fields.strategy === "pipeline" ? "" : fields.strategy };
}

/** The options that the form has no field for. Another client's load may have had them, and Edit keeps them. */
function othersOf(initial: LoadOptions): Record<string, unknown> {
  const own: string[] = ["source", ...FIELDS, ...(Array.isArray(initial.hosts) ? ["hosts"] : [])];
  return Object.fromEntries(
    Object.entries(initial).filter(([key, value]) => !own.includes(key) && (value ?? null) !== null),
  );
}

function numeric(text: string): number | undefined {
  return text ? Number(text) : undefined;
}
