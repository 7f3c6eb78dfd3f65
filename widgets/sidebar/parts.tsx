/** Small pieces that the sections share. */

import { codeIcon, type LabIcon } from "@jupyterlab/ui-components";
import React, { createContext, type MouseEvent, type ReactNode, useContext } from "react";
import { once } from "../shared/controls";

/** Puts a hint's code into a notebook. Without it, hints are only shown. */
export const InsertHint = createContext<((code: string) => unknown) | null>(null);

export function Icon({ icon }: { icon: LabIcon }) {
  return <icon.react tag="span" className="exo-icon" />;
}

interface Pressable {
  onClick: () => unknown;
  disabled?: boolean;
  /** Its action is under way. Unlike a disabled button, it keeps the focus. */
  busy?: boolean;
}

/** The attributes of a button that acts once on a double-click. */
export function pressable({ onClick, disabled, busy }: Pressable) {
  return {
    type: "button" as const,
    disabled,
    "aria-disabled": busy || undefined,
    "aria-busy": busy || undefined,
    onClick: once(() => void (busy || onClick())),
    // The first click may have passed the focus on, as to a notebook.
    onMouseDown: (event: MouseEvent) => event.detail > 1 && event.preventDefault(),
  };
}

export function IconButton({
  icon,
  label,
  expanded,
  ...press
}: Pressable & { icon: LabIcon; label: string; expanded?: boolean }) {
  return (
    <button
      className="exo-icon-button"
      title={label}
      aria-label={label}
      aria-expanded={expanded}
      {...pressable(press)}
    >
      <Icon icon={icon} />
    </button>
  );
}

export function Button({
  primary,
  children,
  ...press
}: Pressable & { primary?: boolean; children: ReactNode }) {
  return (
    <button className={`exo-button${primary ? " exo-primary" : ""}`} {...pressable(press)}>
      {children}
    </button>
  );
}

/** The button that submits its form, as Enter in a field does. */
export function Submit({ disabled, busy, children }: Omit<Pressable, "onClick"> & { children: ReactNode }) {
  return (
    <button
      className="exo-button exo-primary"
      disabled={disabled}
      aria-busy={busy || undefined}
      onClick={(event) => (busy || event.detail > 1) && event.preventDefault()}
    >
      {children}
    </button>
  );
}

export function Section({
  title,
  tools,
  children,
}: {
  title: string;
  tools: ReactNode;
  children: ReactNode;
}) {
  return (
    <section aria-label={title} tabIndex={-1}>
      <header className="exo-section-head">
        <h2>{title}</h2>
        {tools}
      </header>
      {children}
    </section>
  );
}

/** Its colour only repeats a word that stands beside it. */
export function Dot({ tone }: { tone: "good" | "busy" | "warn" | "bad" | "off" }) {
  return <span className={`exo-dot exo-dot-${tone}`} />;
}

/** Without a total, it shows only that something goes on. */
export function Progress({ label, done, total }: { label: string; done: number; total: number }) {
  const percent = total ? Math.min(100, Math.round((100 * done) / total)) : undefined;
  return (
    <div className="exo-progress" role="progressbar" aria-label={label} aria-valuenow={percent}>
      <div style={percent === undefined ? undefined : { width: `${percent}%` }} />
    </div>
  );
}

/** The server's messages put commands in backticks. */
export function Prose({ text }: { text: string }) {
  // A command for a notebook stands on lines of its own, where a full stop after it would dangle.
  const parts = text.replace(/(`%exo [^`\n]+`)[.,;] ?/g, "$1").split(/`([^`\n]+)`/);
  const shown = (part: string, index: number) =>
    part.startsWith("%exo ") ? <Hint key={index} command={part} /> : <code key={index}>{part}</code>;
  return <>{parts.map((part, index) => (index % 2 ? shown(part, index) : part))}</>;
}

/** A magic, in a form that runs in a new notebook too. */
function Hint({ command }: { command: string }) {
  const insert = useContext(InsertHint);
  const code = `%load_ext exo_jupyter\n${command}`;
  return (
    <span className="exo-hint">
      <code>{code}</code>
      {insert && <IconButton icon={codeIcon} label="Insert into a notebook" onClick={() => insert(code)} />}
    </span>
  );
}

/** Whose a request or a cache is. A notebook's folders give way before its name does. */
export function Owner({ owner }: { owner: string }) {
  const cut = owner.startsWith("HTTP") ? 0 : owner.lastIndexOf("/") + 1;
  return (
    <span className="exo-grow exo-owner" title={owner}>
      {cut > 0 && <span className="exo-muted">{owner.slice(0, cut)}</span>}
      <span>{owner.slice(cut)}</span>
    </span>
  );
}

/** One line, with the reason for it a click away. */
export function Fold({ summary, text }: { summary: string; text: string }) {
  return (
    <details className="exo-note">
      <summary>{summary}</summary>
      <Prose text={text} />
    </details>
  );
}

export function Problem({
  tone = "error",
  title,
  aside,
  text,
  children,
}: {
  tone?: "error" | "warning";
  title?: string;
  aside?: string;
  text: string;
  children?: ReactNode;
}) {
  return (
    <div className={`exo-problem exo-${tone}`} role="alert">
      {title && (
        <div className="exo-problem-head">
          <strong>{title}</strong>
          <span className="exo-note">{aside}</span>
        </div>
      )}
      <p>
        <Prose text={text} />
      </p>
      {children && <div className="exo-buttons">{children}</div>}
    </div>
  );
}

export function joined(...parts: (string | number | false | null | undefined)[]): string {
  return parts.filter(Boolean).join(" · ");
}

export function grouped(count: number): string {
  return count.toLocaleString("en-US");
}

export function rate(tokensPerSecond: number): string {
  return tokensPerSecond < 100 ? tokensPerSecond.toFixed(1) : grouped(Math.round(tokensPerSecond));
}
