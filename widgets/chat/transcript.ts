/** The last messages, in a box that stays at its end unless the reader has scrolled away. */

import { button, iconButton, once } from "../shared/controls";
import { h, setText } from "../shared/dom";
import { counted } from "../shared/format";
import { caretDownIcon } from "../shared/icons";
import { Answer } from "./answer";
import { setDirectedText } from "../shared/direction";
import { Instruction, Question } from "./question";
import type { Place, Row, Services } from "./rows";
import type { Entry, State } from "./state";

const NEAR = 24; // pixels from the end
const TURNS = 20; // that are drawn at first, and the fewest that stay
const MORE = 50; // turns

interface Group {
  /** Stays the same while earlier turns come and go. */
  key: string;
  entry: Entry;
  index: number;
  turn: number;
  results: Entry[];
}

export class Transcript {
  #system = new Instruction();
  #more = button(
    "Show earlier turns",
    once(() => void this.#showEarlier(MORE)),
  );
  #all = button(
    "",
    once(() => void this.#showEarlier(Infinity)),
  );
  #earlier = h("div", { class: "exo-earlier" }, this.#more, this.#all);
  #list = h("div");
  #empty = h("p", { class: "exo-empty" });
  #leftOut = h("p", { class: "exo-left-out" });
  #unsent = h("div", { class: "exo-bubble" });
  #outbox = h("div", { class: "exo-question exo-unsent" }, this.#unsent);
  #content = h("div", {}, this.#system.element, this.#earlier, this.#list, this.#empty, this.#outbox);
  #log = h(
    "div",
    // The status bar announces an answer once it is whole; a live log would read out each token.
    { class: "exo-turns", role: "log", "aria-live": "off", "aria-label": "Conversation", tabindex: 0 },
    this.#content,
  );
  #jump = iconButton(caretDownIcon, "Go to the end", () => this.follow());
  readonly element = h("div", { class: "exo-transcript" }, this.#log, this.#jump);
  #rows = new Map<string, { row: Row; entry?: Entry; place?: Place }>();
  #firstTurn = 0; // that is drawn
  #showsTokens = false;
  #isFollowing = true;
  #top = 0;

  constructor(private readonly services: Services) {
    this.#jump.hidden = true;
    this.#log.addEventListener("scroll", () => this.#scrolled());
    const resizes = new ResizeObserver(() => (this.#isFollowing ? this.follow() : this.#scrolled()));
    resizes.observe(this.#content);
    services.session.link.signal.addEventListener("abort", () => resizes.disconnect());
  }

  update(showsTokens: boolean): void {
    const { session } = this.services;
    const { status, earlierTurns } = session.state;
    this.#showsTokens = showsTokens;
    const groups = grouped(session.state);
    const turns = (groups.at(-1)?.turn ?? -1) + 1;
    const last = Math.max(0, turns - TURNS);
    // Rows go only while nobody reads or edits them.
    const isCrowded = turns - this.#firstTurn > 2 * TURNS && this.#isFollowing;
    if (this.#firstTurn > last || (isCrowded && !this.#list.querySelector("textarea")))
      this.#firstTurn = last;
    this.#firstTurn = Math.max(this.#firstTurn, earlierTurns);
    this.#draw(this.#firstTurn ? groups.filter(({ turn }) => turn >= this.#firstTurn) : groups);
    this.#system.element.hidden = !status.system;
    this.#system.update({ role: "system", text: status.system });
    this.#earlier.hidden = !this.#firstTurn;
    this.#more.disabled = this.#firstTurn === earlierTurns && !session.link.isConnected;
    this.#all.disabled = earlierTurns > 0 && !session.link.isConnected;
    this.#all.hidden = this.#firstTurn <= MORE;
    setText(this.#all, `Show all ${counted(turns, "turn")}`);
    const unsent = session.waiting?.kind === "send" && !session.isBusy ? session.waiting.text : "";
    setDirectedText(this.#unsent, unsent);
    this.#outbox.hidden = !unsent;
    this.#empty.hidden = turns > 0 || Boolean(unsent);
    setText(this.#empty, `Ask ${status.model} something.`);
  }

  follow(): void {
    this.#isFollowing = this.#jump.hidden = true;
    this.#log.scrollTop = this.#log.scrollHeight;
    this.#top = this.#log.scrollTop;
  }

  #draw(groups: Group[]): void {
    const { session } = this.services;
    const { activity, leftOut } = session.state.status;
    const keys = new Set(groups.map(({ key }) => key));
    for (const [key, { row }] of this.#rows) {
      if (keys.has(key)) continue;
      row.close?.();
      row.element.remove();
      this.#rows.delete(key);
    }
    let next: HTMLElement | null = null;
    for (const { key, entry, index, turn, results } of groups.toReversed()) {
      const isLast = next === null;
      const isLive = isLast && activity !== "idle";
      const isLocked = !session.canAskAgain;
      const place = { index, turn, results, isLast, isLive, isLocked, showsTokens: this.#showsTokens };
      const known = this.#rows.get(key);
      const row = known?.row ?? this.#newRow(entry.role);
      if (!known) this.#list.insertBefore(row.element, next);
      if (known?.entry !== entry || !known.place || !isSame(known.place, place)) row.update(entry, place);
      this.#rows.set(key, { row, entry, place });
      next = row.element;
    }
    const firstSeen = leftOut && this.#rows.get(`${leftOut.turns} 0 user`)?.row.element;
    if (!firstSeen) this.#leftOut.remove();
    else if (firstSeen.previousSibling !== this.#leftOut) firstSeen.before(this.#leftOut);
    if (leftOut && !firstSeen) this.#list.prepend(this.#leftOut);
    setText(this.#leftOut, leftOut?.note ?? "");
  }

  #newRow(role: string): Row {
    if (role === "user") return new Question(this.services);
    return role === "assistant" ? new Answer(this.services) : new Instruction();
  }

  async #showEarlier(turns: number): Promise<void> {
    const { session } = this.services;
    const wanted = Math.max(0, this.#firstTurn - turns);
    const { first, earlierTurns } = session.state;
    if (wanted < earlierTurns) await session.fetchEarlier(wanted ? 2 * (earlierTurns - wanted) : first);
    const fromEnd = this.#log.scrollHeight - this.#log.scrollTop;
    const hadFocus = this.#earlier.contains(document.activeElement);
    this.#firstTurn = wanted;
    this.#isFollowing = this.#jump.hidden = false;
    this.update(this.#showsTokens);
    this.#log.scrollTop = this.#top = turns === Infinity ? 0 : this.#log.scrollHeight - fromEnd;
    if (hadFocus) this.#log.focus({ preventScroll: true });
  }

  /** Growth also takes the end out of sight, so only moving up counts as leaving. */
  #scrolled(): void {
    const { scrollTop, scrollHeight, clientHeight } = this.#log;
    if (scrollHeight - scrollTop - clientHeight < NEAR) this.#isFollowing = true;
    else if (scrollTop < this.#top) this.#isFollowing = false;
    this.#top = scrollTop;
    this.#jump.hidden = this.#isFollowing;
  }
}

/** Each result goes with the answer that called for it. */
function grouped({ entries, first, earlierTurns }: State): Group[] {
  const groups: Group[] = [];
  let [turn, start] = [earlierTurns - 1, 0];
  entries.forEach((entry, at) => {
    const last = groups.at(-1);
    if (entry.role === "user") [turn, start] = [turn + 1, at];
    if (entry.role === "tool" && last && last.results.length < last.entry.calls.length)
      last.results.push(entry);
    else
      groups.push({
        key: `${turn} ${at - start} ${entry.role}`,
        entry,
        index: first + at,
        turn,
        results: [],
      });
  });
  return groups;
}

function isSame({ results, ...was }: Place, now: Place): boolean {
  const names = Object.keys(was) as (keyof typeof was)[];
  const hasSameResults =
    results.length === now.results.length && results.every((it, at) => it === now.results[at]);
  return hasSameResults && names.every((name) => was[name] === now[name]);
}
