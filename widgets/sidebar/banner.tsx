/** Says whether a view is current, in the words and colours that the chat and the inspector use. */

import React, { type ReactNode } from "react";
import { LABELS, type Liveness } from "../shared/liveness";
import { Prose } from "./parts";

/** It takes no room unless something is wrong, so that an update moves nothing under the pointer. */
export function Banner({
  liveness: { state, note },
  children,
}: {
  liveness: Liveness;
  children?: ReactNode;
}) {
  if (state === "current") return null;
  if (state === "updating")
    return (
      <div className="exo-updating">
        <span className="exo-indicator" title={note}>
          {LABELS[state]}
        </span>
      </div>
    );
  return (
    <div className="exo-banner" role="alert">
      <span>
        <strong>{LABELS[state]}.</strong> <Prose text={note} />
      </span>
      {children}
    </div>
  );
}
