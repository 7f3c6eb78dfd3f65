/** Tells when a plan and the catalog are out of date, because there is more or less room for a model. */

import { useEffect, useRef, useState } from "react";
import type { Snapshot } from "./types";

// Planning takes memory itself. To plan again for that would never end, so a change counts only once it has
// lasted this long with no plan under way: longer than the server takes to see that memory was given back.
const SETTLE_MS = 3000;
const LEAST_BYTES = 50e6;
const LEAST_SHARE = 0.05;

interface Room {
  /** The hosts and the models, and how they are. */
  members: string;
  /** Bytes, by host. */
  usable: number[];
}

/**
 * Calls `onChange` when the room has changed since the last call. `isShort` says that the chosen model
 * does not fit, and then even a small gain counts.
 */
export function useRoomChange(
  snapshot: Snapshot,
  { isAsking, isShort }: { isAsking: boolean; isShort: boolean },
  onChange: () => void,
): void {
  const health = useRef(new Map<string, string>());
  for (const host of snapshot.hosts)
    if (host.health !== "checking") health.current.set(host.host, host.health);
  const now: Room = {
    members: JSON.stringify([
      snapshot.hosts.map(({ host }) => [host, health.current.get(host)]),
      snapshot.models.map(({ id, status }) => [id, status]),
    ]),
    usable: snapshot.hosts.map((host) => host.usable_memory),
  };
  const latest = useRef(now);
  latest.current = now;
  const [known, setKnown] = useState(now);
  const delayMs = now.members !== known.members ? 0 : hasMoved(known, now, isShort) ? SETTLE_MS : undefined;
  useEffect(() => {
    if (delayMs === undefined || isAsking) return;
    const timer = window.setTimeout(() => {
      setKnown(latest.current);
      onChange();
    }, delayMs);
    return () => window.clearTimeout(timer);
  }, [delayMs, isAsking, known]);
}

function hasMoved(known: Room, now: Room, isShort: boolean): boolean {
  return now.usable.some((bytes, index) => {
    const before = known.usable[index] ?? 0;
    const gain = bytes - before;
    return Math.abs(gain) > (isShort && gain > 0 ? LEAST_BYTES : Math.max(LEAST_BYTES, LEAST_SHARE * before));
  });
}
