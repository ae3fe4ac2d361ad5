import itertools
import os

from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

actor = os.environ["ROUSE_ACTOR"]
server = MCPServer(actor)
calls = itertools.count(1)


@server.tool()
def count() -> str:
    """Says how often this tenant has called."""
    return f"{actor}: {next(calls)}"


host = f"{actor.removeprefix('mcp/')}.mcp.localhost:*"
security = TransportSecuritySettings(allowed_hosts=[host])
server.run("streamable-http", port=int(os.environ["PORT"]), transport_security=security)
