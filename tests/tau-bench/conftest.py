import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


def written(message, with_reasoning):
    calls = "".join(c["function"]["name"] + c["function"]["arguments"] for c in message.get("tool_calls") or [])
    reasoning = (message.get("reasoning_content") or "") if with_reasoning else ""
    return f"{reasoning}{message.get('content') or ''}{calls}\0"


class Handler(BaseHTTPRequestHandler):
    """A stand-in for SGLang, whose tokens are bytes. Its template drops old reasoning, so one row takes splicing."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        history = "".join(f"<{m['role']}>{written(m, False)}" for m in request["messages"])
        prompt = request.get("input_ids") or list(f"{history}<assistant>".encode())
        if self.path == "/v1/tokenize":
            return self.send({"tokens": prompt})
        message = {"content": "."} if request.get("max_tokens") == 1 else self.server.policy(request)
        completion = list(written(message, True).encode())
        choice = {"index": 0, "message": {"role": "assistant", **message}}
        choice["finish_reason"] = "tool_calls" if "tool_calls" in message else "stop"
        choice.update(prompt_token_ids=prompt, response_token_ids=completion)
        choice["logprobs"] = {"content": [{"logprob": -0.5}] * len(completion)}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(completion)}
        return self.send({"id": "r", "model": "m", "choices": [choice], "usage": usage})

    def send(self, reply):
        body = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def engine():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
