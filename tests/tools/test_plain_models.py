"""A list of models that is JSON in all but its content type, as sglang-router sends it."""

import asyncio
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

from mmref.tools.endpoint import connect


class Router(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(b'{"data":[{"id":"m"}]}')


def test_the_model_is_found():
    async def model(port):
        async with connect(f"http://127.0.0.1:{port}") as endpoint:
            return endpoint.model

    with HTTPServer(("127.0.0.1", 0), Router) as server:
        Thread(target=server.handle_request, daemon=True).start()
        assert asyncio.run(model(server.server_port)) == "m"
