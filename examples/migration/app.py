"""Counts its visits in a table that the migration makes."""

from wsgiref.types import StartResponse, WSGIEnvironment

import psycopg


def app(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    with psycopg.connect() as database:
        [(number,)] = database.execute(
            "INSERT INTO visits DEFAULT VALUES RETURNING number"
        )
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [f"Visit number {number}\n".encode()]
