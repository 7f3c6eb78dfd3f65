/** What a load would do: its plan, and what becomes of a model that has its name. */

import React from "react";
import type { Fetched } from "./fetched";
import { LayerMap } from "./layers";
import { grouped, joined, Problem, Progress, rate } from "./parts";
import type { Model, Plan } from "./types";

export function Preview({ plan: fetched, holder }: { plan: Fetched<Plan | undefined>; holder?: Model }) {
  const { error, isPending, isAsking } = fetched;
  const plan = error ? undefined : fetched.value;
  const speed = plan?.tokens_per_second;
  const facts = plan?.problem
    ? "does not fit"
    : plan && joined(`${grouped(plan.context)} context`, speed && `~${rate(speed)} tokens/s`);
  const problem = !isPending && (error?.message ?? plan?.problem);
  return (
    <section className="exo-preview" aria-label="Plan" aria-busy={isPending}>
      <div className="exo-row">
        <h3 className="exo-grow">Plan</h3>
        {isAsking && !isPending && <span className="exo-note">updating…</span>}
      </div>
      <p className="exo-note" role="status" hidden={Boolean(error)}>
        {isPending ? "Planning…" : facts}
      </p>
      {isPending && !plan && <Progress label="Planning" done={0} total={0} />}
      {plan && <LayerMap ranks={plan.ranks} leftOut={plan.hosts.filter((host) => host.left_out)} />}
      {problem && <Problem text={problem} />}
      {holder && plan?.name_in_use && <NameInUse name={holder.name} {...plan.name_in_use} />}
    </section>
  );
}

function NameInUse({ name, same, differences }: { name: string } & NonNullable<Plan["name_in_use"]>) {
  if (same)
    return <p className="exo-note">{name} has these options already, so no second copy is started.</p>;
  const how = differences.length ? `\nThat one has ${differences.join(", ")}.` : "";
  const text = `Give this model another name, or replace the ${name} that is there.${how}`;
  return <Problem tone="warning" title="The name is in use" text={text} />;
}
