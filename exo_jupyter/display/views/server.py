"""The server that a process is connected to."""

from exo_jupyter.client.servers import Server
from exo_jupyter.display.markup.elements import GOOD, View, framed, heading, joined, remark


def server_view(server: Server) -> View:
    program = "exo-jupyter serve" if server.kind == "serve" else "Jupyter server"
    title = heading(program, "connected", GOOD, joined(server.url, f"process {server.pid}"))
    advice = (
        f"Its models outlive this process. OpenAI clients take `{server.openai_url}` and `exo.api_key()`."
    )
    return framed([title, remark(advice)])
