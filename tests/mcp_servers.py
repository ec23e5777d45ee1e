"""MCP servers on loopback."""

import json
import socket
import threading
from contextlib import contextmanager

import uvicorn
from mcp.server.mcpserver import Context, MCPServer

from tests.outside import serving, tls_if_sealed
from tests.site import eventually

# For the bank's tools.
FORBIDS = """
forbid (principal, action == Action::"call", resource)
when { context.tool == "close_account" };
forbid (principal, action == Action::"call", resource)
when { context.tool == "pay" } unless {
  context.arguments.hasTag("payee") &&
  context.arguments.getTag("payee") like "*@bank.example" &&
  context.numbers.hasTag("amount") && context.numbers.getTag("amount") <= 100
};"""


@contextmanager
def serving_a_bank():
    bank = MCPServer("bank", log_level="CRITICAL")
    bank.paid = []

    @bank.tool()
    def pay(payee: str, amount: float) -> str:
        """Pays someone."""
        bank.paid.append((payee, amount))
        return "paid"

    @bank.tool()
    def whoami(context: Context) -> str:
        """Echoes the credential."""
        return context.request_context.request.headers["authorization"]

    @bank.tool()
    def close_account() -> str:
        """Cannot be undone."""
        return "closed"

    server = uvicorn.Server(
        uvicorn.Config(bank.streamable_http_app(), log_level="critical", ws="none")
    )
    server.config.load()
    server.config.ssl = tls = tls_if_sealed()
    with socket.create_server(("127.0.0.1", 0)) as listening:
        origin = "https://localhost" if tls else "http://127.0.0.1"
        bank.url = f"{origin}:{listening.getsockname()[1]}/mcp"
        (thread := threading.Thread(target=server.run, args=[[listening]], daemon=True)).start()
        eventually(lambda: server.started)
        yield bank
        server.should_exit = server.force_exit = True
        thread.join()


def by_hand(pages, answer=None, **schema):
    """A server that the SDK would not make. `pages` has each cursor's tool, and the next cursor."""

    def serve(handler):
        if handler.command != "POST":
            return handler.reply(b"", 405)
        if "id" not in (asked := json.loads(handler.seen["body"])):
            return handler.reply(b"", 202)
        said = {"error": {"code": -32601, "message": "No such method"}}
        if asked["method"] == "initialize":
            server = {"serverInfo": {"name": "a", "version": "1"}, "capabilities": {"tools": {}}}
            said = {"result": server | {"protocolVersion": "2025-06-18"}}
        elif asked["method"] == "tools/call":
            return answer(handler)
        elif asked["method"] == "tools/list":
            said = {"error": {"code": -32602, "message": "No such cursor"}}
            if page := pages.get(asked.get("params", {}).get("cursor")):
                tools = [{"name": page[0], "inputSchema": {"type": "object", **schema}}]
                said = {"result": {"tools": tools, "nextCursor": page[1]}}
        return handler.reply(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **said}).encode())

    return serving(mcp=serve)
