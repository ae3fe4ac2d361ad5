"""Calls a tenant's tool for each line of input, in one session: client.py acme 8080"""

import asyncio
import sys

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client


async def main(tenant: str, port: str) -> None:
    # Not every resolver knows the names under localhost.
    headers = {"host": f"{tenant}.mcp.localhost:{port}"}
    async with httpx2.AsyncClient(headers=headers, timeout=60) as http:
        url = f"http://127.0.0.1:{port}/mcp"
        transport = streamable_http_client(url, http_client=http)
        async with Client(transport, mode="legacy") as client:
            while await asyncio.to_thread(sys.stdin.readline):
                result = await client.call_tool("count")
                print(result.structured_content, flush=True)


asyncio.run(main(sys.argv[1], sys.argv[2]))
