"""The tests that every engine must pass, ours and those of other packages.

    from exo_jupyter.conformance import suite_for

    TestMine = suite_for("mine")

The reference is `plain`, a decoder in NumPy, on the tiny checkpoints that `checkpoints` writes.
"""

from collections.abc import Sequence


def suite_for(engine: str, *, peers: Sequence[str] = ()) -> type:
    """A class for pytest to collect, with the tests of the core and of each capability that is declared.

    Args:
        engine: Its name, as in `engine=`. It is not imported until a test runs.
        peers: Other installed engines, with which it also exchanges hidden states and caches.
    """
    from exo_jupyter.conformance.parts.assembly import assemble  # which needs pytest, as `plain` does not

    return assemble(engine, peers)
