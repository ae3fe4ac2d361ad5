"""Counts visits in PostgreSQL. Nothing here knows that the database may be asleep."""

from wsgiref.types import StartResponse, WSGIEnvironment

import psycopg

with psycopg.connect() as connection:
    connection.execute("CREATE TABLE IF NOT EXISTS visits (number serial)")


def app(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    text = "Healthy"
    if environ["PATH_INFO"] == "/visits":
        with psycopg.connect() as database:
            [(number,)] = database.execute(
                "INSERT INTO visits DEFAULT VALUES RETURNING number"
            )
        text = f"Visit number {number}"
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [f"{text}\n".encode()]
