"""A bounded campaign of random faults, in the lab's namespaces. It needs Linux and root."""

import argparse
import multiprocessing
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

from tests.campaign.trials import run_campaign
from tests.support.lab import missing_requirement

FAULTS = {"encrypted": 300, "mpi": 60}
_IN_ONE_LAB = 30  # faults


def main():
    parser = argparse.ArgumentParser(prog="make faults", description=__doc__)
    parser.add_argument("--transport", choices=[*FAULTS, "ucx"], help="default: encrypted, then mpi")
    parser.add_argument("--faults", type=int, help="on each transport; default: 300 encrypted, else 60")
    parser.add_argument("--labs", type=int, default=4, help="how many run at once: a trial mostly waits")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if reason := missing_requirement():
        sys.exit(f"No campaign can run here: {reason}.")
    shares = []
    for transport in [arguments.transport] if arguments.transport else FAULTS:
        count = arguments.faults or FAULTS.get(transport, 60)
        shares += [(transport, min(_IN_ONE_LAB, count - done)) for done in range(0, count, _IN_ONE_LAB)]
    by_kind = defaultdict(list)
    with ProcessPoolExecutor(arguments.labs, multiprocessing.get_context("spawn")) as labs:
        running = [
            (transport, labs.submit(run_campaign, transport, count, seed))
            for seed, (transport, count) in enumerate(shares, arguments.seed)
        ]
        for transport, trials in running:
            for trial in trials.result():
                by_kind[transport, trial.kind].append(trial)
    print(
        "\n| Transport | Fault | Trials | Failed | Noticed within, s | Old processes gone within, s |\n"
        "|---|---|--:|--:|--:|--:|"
    )
    for (transport, kind), trials in sorted(by_kind.items()):
        failed = sum(bool(trial.problem) for trial in trials)
        noticed, cleared = max(trial.noticed for trial in trials), max(trial.cleared for trial in trials)
        cells = transport, kind.replace("_", " "), len(trials), failed, f"{noticed:.1f}", f"{cleared:.1f}"
        print(f"| {' | '.join(map(str, cells))} |")
    sys.exit(any(trial.problem for trials in by_kind.values() for trial in trials))


if __name__ == "__main__":
    main()
