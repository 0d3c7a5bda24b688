"""A proxy that puts one fault in front of a real server."""

import copy
import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import httpx

ONE_TILE = ("--mm-processor-kwargs", '{"do_image_splitting": false}')


class Refusal(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Upstream:
    """A real server. Its answers to greedy requests with inline media are remembered."""

    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=300, trust_env=False)
        self.memory = {}

    def __call__(self, body):
        """A completion, or a stream's list of chunks."""
        key = json.dumps(body, sort_keys=True)
        if key not in self.memory or body.get("temperature") or '"http://' in key:
            response = self.http.post("/v1/chat/completions", json=body)
            if response.is_error:
                raise Refusal(response.status_code, response.json()["error"]["message"])
            events = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
            self.memory[key] = [*map(json.loads, events)] if body.get("stream") else response.json()
        return copy.deepcopy(self.memory[key])


class Proxy:
    """`fault(body, forward, memory)` answers each chat request. `memory` is a dict that lasts as long as the proxy."""

    def __init__(self, upstream, fault=lambda body, forward, memory: forward(body)):
        self.memory = memory = {}

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self):
                if self.path in memory:
                    return self.reply(200, memory[self.path])
                response = upstream.http.get(self.path)
                return self.reply(response.status_code, response.text, response.headers["content-type"])

            def do_POST(self):
                try:
                    self.answer(json.loads(self.rfile.read(int(self.headers["content-length"]))))
                except (ConnectionError, json.JSONDecodeError):  # one side hangs up
                    self.close_connection = True

            def answer(self, body):
                memory.setdefault("keys", set()).add(self.headers["authorization"])
                try:
                    answer = fault(body, upstream, memory)
                except Refusal as refusal:
                    return self.reply(refusal.status, json.dumps({"error": {"message": str(refusal)}}))
                if isinstance(answer, list):
                    events = "".join(f"data: {event}\n\n" for event in (*map(json.dumps, answer), "[DONE]"))
                    return self.reply(200, events, "text/event-stream")
                return self.reply(200, answer if isinstance(answer, str) else json.dumps(answer))

            def reply(self, status, text, kind="application/json"):
                self.send_response(status)
                self.send_header("content-type", kind)
                self.send_header("content-length", str(len(data := text.encode())))
                self.end_headers()
                self.wfile.write(data)
                if status == 500:  # as uvicorn does, once it has logged the error
                    time.sleep(0.05)
                    self.close_connection = True

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

        self.server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"

    def __enter__(self):
        Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()
