"""A rank's process: it greets the Manager, joins its peers, serves, and exits."""

import faulthandler
import os
import threading
from pathlib import Path

import msgspec

from exo_jupyter.protocol.messages.agent import RENDEZVOUS_VARIABLE, TMPDIR_VARIABLE
from exo_jupyter.protocol.messages.rank import Assign, Hello, Rendezvous
from exo_jupyter.protocol.version import VERSION
from exo_jupyter.rank.distributed.transports.joining import Joining
from exo_jupyter.rank.runtime.manager_link import ManagerLink
from exo_jupyter.rank.runtime.vitals import Vitals
from exo_jupyter.rank.worker import last_word, serve


def main() -> None:
    launcher = os.getppid()
    faulthandler.enable()  # a crash in native code leaves a traceback in the log
    path = Path(os.environ[RENDEZVOUS_VARIABLE])
    rendezvous = msgspec.msgpack.decode(path.read_bytes(), type=Rendezvous)
    vitals, joining = Vitals(), Joining(rendezvous, path.parent)
    link = ManagerLink(rendezvous, joining.rank)
    threading.Thread(target=_exit_when_orphaned, args=(link, vitals, launcher), daemon=True).start()
    try:
        link.send(Hello(size=joining.size, pid=os.getpid(), version=VERSION, endpoint=joining.listen()))
        assign = link.receive()
        assert isinstance(assign, Assign)
        transport = joining.join(assign, vitals)
        # The scratch directory was for joining. MLX keeps compiled code in TMPDIR, and has to execute it.
        os.environ["TMPDIR"] = os.environ[TMPDIR_VARIABLE]
        serve(assign, link, transport, vitals)
        if transport:
            transport.close()
    except BaseException as error:
        link.send(last_word(error))
        link.close()
        os._exit(1)  # an ordinary exit would wait in MPI_Finalize for ranks that are waiting for this one
    os._exit(0)


def _exit_when_orphaned(link: ManagerLink, vitals: Vitals, launcher: int) -> None:
    try:
        link.send_heartbeats(vitals, lambda: os.getppid() == launcher)
    finally:
        os._exit(1)  # the main thread may be deep in a kernel or in MPI


if __name__ == "__main__":
    main()
