"""A rank's link to a Manager that is gone."""

import subprocess
import sys

ORPHAN = """
import gc, sys, zmq
from exo_jupyter.protocol.messages.rank import Rendezvous
from exo_jupyter.rank.runtime.manager_link import ManagerLink
from exo_jupyter.rank.runtime.vitals import Vitals

public, secret = zmq.curve_keypair()
nobody = Rendezvous(address=sys.argv[1], manager_key=public, public_key=public, secret_key=secret)
ManagerLink(nobody, 0).send_heartbeats(Vitals(), lambda: True)
gc.collect()
"""


def test_heartbeats_end_and_one_that_was_never_sent_holds_nothing_up():
    subprocess.run([sys.executable, "-c", ORPHAN, "ipc:///dev/null/nobody"], check=True, timeout=60)
