import { Link } from "../shared/link";
import { CURRENT } from "../shared/liveness";

/** A trace is in the kernel, so it stays current when its model goes. Only the lens asks after that. */
export class TraceLink extends Link {
  override get availability() {
    return { ...CURRENT, offers: [] };
  }

  get modelAvailability() {
    return super.availability;
  }
}
