"""Counts its visits in the database."""

import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Counter(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        with socket.create_connection(("db", 6379)) as database:
            database.sendall(b"INCR visits\r\n")
            count = database.makefile("rb").readline().strip(b":\r\n")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"Visit number " + count + b"\n")


ThreadingHTTPServer(("", 8000), Counter).serve_forever()
