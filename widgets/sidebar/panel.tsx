/** The sidebar's tab. */

import { addIcon, LabIcon, ReactWidget } from "@jupyterlab/ui-components";
import React, { useLayoutEffect } from "react";
import type { Actions } from "./actions";
import { Banner } from "./banner";
import { FailureList } from "./failure_list";
import { MayAsk } from "./fetched";
import { keepFocus, useOpener } from "./focus";
import { Hosts } from "./hosts";
import iconSource from "./icon.svg";
import { LoadForm } from "./load";
import { AskedCard, ModelCard } from "./model";
import { Button, IconButton, InsertHint, Prose, Section } from "./parts";
import { useStore } from "./store";
import type { Model, Snapshot } from "./types";

const icon = new LabIcon({ name: "exo-jupyter:sidebar", svgstr: iconSource });

export class Panel extends ReactWidget {
  constructor(private readonly actions: Actions) {
    super();
    this.id = "exo-sidebar";
    this.title.caption = "Exo";
    this.title.icon = icon;
    this.node.setAttribute("role", "region");
    this.node.setAttribute("aria-label", "Exo");
    this.addClass("exo");
    this.node.tabIndex = -1;
    keepFocus(this.node);
    document.addEventListener("visibilitychange", () => this.listen(this.isVisible));
  }

  protected override render() {
    return <Contents root={this.node} actions={this.actions} />;
  }

  protected override onAfterAttach(): void {
    this.update();
    this.listen(this.isVisible);
  }

  protected override onAfterShow(): void {
    this.listen(true);
  }

  protected override onBeforeHide(): void {
    this.listen(false);
  }

  private listen(isShown: boolean): void {
    this.actions.feed.show(isShown && !document.hidden);
  }
}

function Contents({ root, actions }: { root: HTMLElement; actions: Actions }) {
  const { feed } = actions;
  const snapshot = useStore(feed.snapshot);
  const liveness = useStore(feed.liveness);
  const isLost = liveness.state === "disconnected";
  const mayAsk = useStore(feed.isShown) && !isLost;
  useLayoutEffect(() => {
    root.dataset.liveness = liveness.state;
  }, [liveness]);
  return (
    <MayAsk.Provider value={mayAsk}>
      <InsertHint.Provider value={isLost ? null : (code) => actions.insertHint(code)}>
        <Banner liveness={liveness}>
          {isLost && <Button onClick={() => feed.reconnect()}>Try now</Button>}
        </Banner>
        <FailureList actions={actions} />
        {snapshot && (
          <fieldset className="exo-known" role="presentation" disabled={isLost}>
            <Models snapshot={snapshot} actions={actions} />
            <Hosts snapshot={snapshot} actions={actions} />
          </fieldset>
        )}
      </InsertHint.Provider>
    </MayAsk.Provider>
  );
}

function Models({ snapshot, actions }: { snapshot: Snapshot; actions: Actions }) {
  const { models } = snapshot;
  const form = useStore(actions.form);
  const asked = useStore(actions.doing).filter(({ verb }) => verb === "load");
  const opener = useOpener(form !== null);
  const close = () => actions.form.set(null);
  const tools = (
    <span ref={opener}>
      <IconButton
        icon={addIcon}
        label="Load a model"
        expanded={form !== null}
        onClick={() => (form ? close() : actions.openForm())}
      />
    </span>
  );
  return (
    <Section title="Models" tools={tools}>
      {form && (
        <LoadForm
          key={JSON.stringify(form)}
          initial={form}
          snapshot={snapshot}
          actions={actions}
          onClose={close}
        />
      )}
      {inOrder(models).map((model) => (
        <ModelCard key={model.id} model={model} actions={actions} />
      ))}
      {asked.map(({ object }) => (
        <AskedCard key={object} name={object} />
      ))}
      {!models.length && !asked.length && !form && <Welcome onLoad={() => actions.openForm()} />}
    </Section>
  );
}

/** A replacement stands right below the model that it is to replace. */
function inOrder(models: Model[]): Model[] {
  const place = ({ name }: Model) => models.findIndex((first) => first.name === name);
  return [...models].sort((a, b) => place(a) - place(b));
}

function Welcome({ onLoad }: { onLoad: () => void }) {
  return (
    <div className="exo-welcome">
      <icon.react tag="span" width="40px" />
      <p>No model is loaded.</p>
      <Button primary onClick={onLoad}>
        Choose a model
      </Button>
      <p className="exo-note">
        <Prose text="Or, in a notebook: `%exo load smollm2-360m`" />
      </p>
    </div>
  );
}
