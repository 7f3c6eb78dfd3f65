/** What the transcript and its rows know of each other. */

import type { Parts } from "./parts";
import type { Session } from "./session";
import type { Asking, Entry } from "./state";

/** A token of an answer, and the element that shows it. */
export interface TokenPlace {
  entry: number;
  position: number;
  turn: number;
  element: HTMLElement;
}

export interface Services {
  session: Session;
  parts: Parts;
  /** Starts a turn. Resolves to whether the kernel took it. */
  ask(action: Asking, seen?: Promise<number>): Promise<boolean>;
  /** Puts text that would be lost into the box for the next message. */
  giveBack(text: string): void;
  openToken(place: TokenPlace): void;
}

export interface Place {
  index: number;
  turn: number;
  /** The results that follow an answer. */
  results: Entry[];
  isLast: boolean;
  isLive: boolean;
  /** No turn can begin now. */
  isLocked: boolean;
  showsTokens: boolean;
}

export interface Row {
  readonly element: HTMLElement;
  update(entry: Entry, place: Place): void;
  /** It is about to leave the transcript. */
  close?(): void;
}
