/** The form that loads a model, with a preview of the plan. */

import React, { type FormEvent, useState } from "react";
import type { Actions } from "./actions";
import type { Api } from "./api";
import { useFetched } from "./fetched";
import { LayerMap } from "./layers";
import { Button, grouped, joined, Problem, Progress, rate } from "./parts";
import { Picker } from "./picker";
import type { Card, Host, LoadOptions, Plan } from "./types";

const TYPING_MS = 400; // a plan starts processes on every host, so it waits for a pause

interface Props {
  draft: LoadOptions;
  hosts: Host[];
  actions: Actions;
  onClose: () => void;
}

export function LoadForm({ draft, hosts, actions, onClose }: Props) {
  const catalog = useFetched(
    (signal) => actions.api.call<{ cards: Card[]; problems: string[] }>("catalog", { signal }),
    "",
  );
  const saved = hosts.filter(({ health }) => health !== "unwatched").map(({ host }) => host);
  const [source, setSource] = useState({ text: draft.source, isChosen: draft.source !== "" });
  const [fields, setFields] = useState({
    name: draft.name ?? "",
    ranks: String(draft.ranks ?? ""),
    context: String(draft.context ?? ""),
    bits: String(draft.bits ?? ""),
    cache_bits: String(draft.cache_bits ?? ""),
    strategy: draft.strategy ?? "",
  });
  const [shunned, setShunned] = useState(saved.filter((host) => draft.hosts?.includes(host) === false));

  const cards = catalog.value?.cards ?? [];
  const text = source.text.trim();
  const usualName =
    (cards.find(({ name }) => name === text.toLowerCase())?.id ?? text).split("/").findLast(Boolean) ?? "";
  const options: LoadOptions = {
    source: text,
    name: fields.name.trim() || undefined,
    ranks: fields.ranks ? Number(fields.ranks) : undefined,
    context: fields.context ? Number(fields.context) : undefined,
    bits: fields.bits ? Number(fields.bits) : undefined,
    cache_bits: fields.cache_bits ? Number(fields.cache_bits) : undefined,
    strategy: fields.strategy || undefined,
    hosts: shunned.length ? saved.filter((host) => !shunned.includes(host)) : undefined,
  };
  const choose = (chosen: string) => setSource({ text: chosen, isChosen: chosen.trim() !== "" });
  const submit = (event: FormEvent) => {
    event.preventDefault();
    onClose();
    void actions.load(options, options.name ?? usualName);
  };
  const field = (label: string, key: keyof typeof fields, placeholder: string, min?: number) => (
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
  const menu = (label: string, key: keyof typeof fields, choices: [value: string, words: string][]) => (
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
      </select>
    </label>
  );
  return (
    <form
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
      {[catalog.error, ...(catalog.value?.problems ?? [])].map(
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
      {saved.length > 1 && <HostChoice hosts={saved} shunned={shunned} onChange={setShunned} />}
      {source.isChosen && <Preview api={actions.api} options={options} />}
      <div className="exo-buttons">
        <button className="exo-button exo-primary">Load</button>
        <Button onClick={onClose}>Cancel</Button>
      </div>
    </form>
  );
}

function HostChoice({
  hosts,
  shunned,
  onChange,
}: {
  hosts: string[];
  shunned: string[];
  onChange: (shunned: string[]) => void;
}) {
  return (
    <fieldset>
      <legend>Hosts</legend>
      {hosts.map((host) => (
        <label key={host}>
          <input
            type="checkbox"
            checked={!shunned.includes(host)}
            onChange={({ target }) =>
              onChange(target.checked ? shunned.filter((each) => each !== host) : [...shunned, host])
            }
          />
          <span className="exo-grow">{host}</span>
        </label>
      ))}
    </fieldset>
  );
}

function Preview({ api, options }: { api: Api; options: LoadOptions }) {
  const ask = (signal: AbortSignal) => api.call<Plan>("plan", { method: "POST", body: options, signal });
  const { value: plan, error, isPending } = useFetched(ask, JSON.stringify(options), { delayMs: TYPING_MS });
  const speed = plan?.tokens_per_second;
  const facts = plan?.problem
    ? "does not fit"
    : plan && joined(`${grouped(plan.context)} context`, speed && `~${rate(speed)} tokens/s`);
  return (
    <section className="exo-preview" aria-label="Plan" aria-busy={isPending}>
      <h3>Plan</h3>
      <p className="exo-note" role="status" hidden={Boolean(error)}>
        {isPending ? "Planning…" : facts}
      </p>
      {isPending && !plan && <Progress label="Planning" done={0} total={0} />}
      {plan && <LayerMap ranks={plan.ranks} leftOut={plan.hosts.filter((host) => host.left_out)} />}
      {!isPending && (error || plan?.problem) && <Problem text={error || plan?.problem || ""} />}
    </section>
  );
}
