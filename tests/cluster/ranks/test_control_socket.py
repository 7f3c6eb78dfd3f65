import asyncio
import shutil

import zmq

from exo_jupyter.agent.programs import prepare_ranks
from exo_jupyter.agent.scratch import private_directory
from exo_jupyter.cluster.ranks.control_socket import ControlSocket
from exo_jupyter.protocol.messages.rank import Progress, Report
from exo_jupyter.protocol.wire import encode


def test_only_the_launchs_own_key_is_admitted():
    async def scenario(directory):
        reports = asyncio.Queue()
        control = ControlSocket(f"ipc://{directory}/ranks", reports.put_nowait, lambda rank: None)
        rendezvous, context = control.rendezvous, zmq.Context()

        def greet(activity, keys):
            socket = context.socket(zmq.DEALER)
            socket.curve_serverkey = rendezvous.manager_key
            socket.curve_publickey, socket.curve_secretkey = keys
            refusals = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH)
            socket.connect(rendezvous.address)
            socket.send(encode(Report(0, Progress(activity))))
            return socket, refusals

        try:
            stranger = greet("stranger", zmq.curve_keypair())
            assert await asyncio.to_thread(stranger[1].poll, 30_000)
            rank = greet("rank", (rendezvous.public_key, rendezvous.secret_key))
            assert (await asyncio.wait_for(reports.get(), 30)).body.activity == "rank"
            assert reports.empty()
            assert not rank[1].poll(0)

            prepare_ranks(directory, encode(rendezvous), threads=1)
            assert [path.stat().st_mode & 0o777 for path in (directory, directory / "rendezvous")] == [
                0o700,
                0o600,
            ]
        finally:
            context.destroy(linger=0)
            control.close()

    directory = private_directory()
    try:
        asyncio.run(scenario(directory))
    finally:
        shutil.rmtree(directory)
