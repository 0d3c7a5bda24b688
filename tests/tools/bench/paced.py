"""An endpoint whose answers take set times. Run it to compare `mmref bench` with another client."""

import json
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        self.start(200, "application/json")
        self.wfile.write(b'{"data": [{"id": "paced"}]}')

    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.server
        start, tokens = time.monotonic(), body.get("max_tokens") or body["max_completion_tokens"]
        server.bodies.append(body)
        fault = server.faults.get(len(server.bodies))
        if fault == "refuse":
            self.start(400, "application/json")
            self.wfile.write(b'{"error": {"message": "no images here"}}')
            return
        if server.together:
            server.together.wait(30)
        self.start(200, "text/event-stream")
        with suppress(OSError):
            self.event(delta={"role": "assistant", "content": ""})
            for index in range(tokens - (fault == "cut")):
                time.sleep(max(0, start + server.first_token + index * server.per_token - time.monotonic()))
                self.event(delta={"content": " word"}, finish_reason="length" if index == tokens - 1 else None)
            self.event(usage={"prompt_tokens": 10, "completion_tokens": tokens, "total_tokens": 10 + tokens})
            self.wfile.write(b"data: [DONE]\n\n")

    def start(self, status, kind):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()

    def event(self, usage=None, **choice):
        chunk = {"object": "chat.completion.chunk", "choices": [{"index": 0, **choice}] if choice else []}
        self.wfile.write(f"data: {json.dumps(chunk | {'usage': usage})}\n\n".encode())

    def log_message(self, *_):
        pass


class Paced(ThreadingHTTPServer):
    """`faults` maps a request's number, from 1, to "refuse" or "cut". `together` holds answers until so many wait."""

    request_queue_size = 64

    def __init__(self, first_token=0.0, per_token=0.0, faults=None, together=0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.first_token, self.per_token, self.faults, self.bodies = first_token, per_token, faults or {}, []
        self.together = together and threading.Barrier(together)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


if __name__ == "__main__":
    print(Paced(*map(float, sys.argv[1:3])).url, flush=True)
    threading.Event().wait()
