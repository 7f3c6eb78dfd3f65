/** The form that saves a host. */

import React, { type FormEvent, useState } from "react";
import type { Actions } from "./actions";
import { messageOf } from "./api";
import { Button, Problem, Submit } from "./parts";

export function HostForm({ actions, onClose }: { actions: Actions; onClose: () => void }) {
  const [fields, setFields] = useState({ host: "", port: "", python: "" });
  const [isSaving, setSaving] = useState(false);
  const [refusal, setRefusal] = useState("");
  const submit = (event: FormEvent) => {
    event.preventDefault();
    const [, host = "", suffix] = /^(.*?)(?::(\d+))?$/.exec(fields.host.trim()) ?? []; // as in studio:2222
    if (host.includes(":") || (suffix && fields.port && Number(suffix) !== Number(fields.port)))
      return setRefusal("Give the host's name alone, as in me@studio, and its port under Port.");
    const digits = fields.port || suffix;
    const port = digits ? Number(digits) : undefined;
    setSaving(true);
    setRefusal("");
    actions
      .addHost({ host, port, python: fields.python.trim() || undefined })
      .then(onClose, (error) => setRefusal(messageOf(error)))
      .finally(() => setSaving(false));
  };
  const bound = (key: keyof typeof fields) => ({
    className: "exo-field",
    value: fields[key],
    spellCheck: false,
    autoComplete: "off",
    onChange: ({ target }: { target: HTMLInputElement }) => setFields({ ...fields, [key]: target.value }),
  });
  return (
    <form
      className="exo-card exo-form"
      aria-label="Add a host"
      onSubmit={submit}
      onKeyDown={({ key }) => key === "Escape" && onClose()}
    >
      <div className="exo-pair">
        <label className="exo-wide">
          Host
          <input {...bound("host")} placeholder="me@studio" required autoFocus />
        </label>
        <label>
          Port
          <input {...bound("port")} type="number" min={1} max={65535} placeholder="auto" />
        </label>
      </div>
      <label>
        Python
        <input {...bound("python")} placeholder="auto" />
      </label>
      <p className="exo-note">
        The Jupyter machine must be able to log in there with ssh, without a password.
      </p>
      {refusal && <Problem text={refusal} />}
      <div className="exo-buttons">
        <Submit busy={isSaving}>Add</Submit>
        <Button onClick={onClose}>Cancel</Button>
      </div>
    </form>
  );
}
