"""An OpenAI-compatible server with no model, which records what it is sent and has other servers' quirks."""

import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TEMPLATE = ["<user>"] * 5


@dataclass
class Received:
    tokens: list
    max_tokens: int
    started: float


class MockServer(ThreadingHTTPServer):
    """A token is an id or a word. `before_reply(request)` may wait, and may return a fault to answer with."""

    request_queue_size = 128

    def __init__(self, context=None, lists_context=True, key=None, takes_ids=True, usage=True, before_reply=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.context = context
        self.lists_context = lists_context
        self.key = key
        self.takes_ids = takes_ids
        self.usage = usage
        self.before_reply = before_reply or (lambda request: None)
        self.received = []

    @property
    def turns(self):
        """What was received after the two requests that measure the tokenizer."""
        return self.received[2:]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, text, missing_bytes=0):
        self.send_response(status)
        self.send_header("Content-Length", len(text) + missing_bytes)
        self.end_headers()
        self.wfile.write(text.encode())

    def is_authorized(self):
        return not self.server.key or self.headers["Authorization"] == f"Bearer {self.server.key}"

    def do_GET(self):
        if not self.is_authorized():
            return self.answer(401, "wrong key")
        model = {"id": "m"}
        if self.server.lists_context:
            model["max_model_len"] = self.server.context
        self.answer(200, json.dumps({"data": [model]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.is_authorized():
            return self.answer(401, "wrong key")
        if "messages" in body:
            tokens = TEMPLATE + body["messages"][0]["content"].split()
        elif isinstance(body["prompt"], str):
            tokens = body["prompt"].split()
        elif self.server.takes_ids:
            tokens = body["prompt"]
        else:
            return self.answer(422, "the prompt must be text")
        request = Received(tokens, body["max_tokens"], time.monotonic())
        if self.server.context and len(tokens) + request.max_tokens >= self.server.context:
            return self.answer(400, "too long")
        self.server.received.append(request)
        fault = self.server.before_reply(request)
        if fault == "status":
            return self.answer(503, "busy")
        chunks = [{"choices": [{"text": "x"}]}] * request.max_tokens
        if fault == "event":
            chunks.append({"error": {"message": "lost"}})
        if self.server.usage:
            usage = {"prompt_tokens": len(tokens), "completion_tokens": request.max_tokens}
            chunks.append({"choices": [], "usage": usage | {"prompt_tokens_details": None}})
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        self.answer(200, events + "data: [DONE]\n\n", missing_bytes=10 if fault == "cut" else 0)
