import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import nltk
import pytest


@pytest.fixture(scope="session", autouse=True)
def words(tmp_path_factory):
    """The game would download NLTK's word list. It gets this one."""
    data = tmp_path_factory.mktemp("nltk")
    (data / "corpora" / "words").mkdir(parents=True)
    (data / "corpora" / "words" / "en-basic").write_text("ox\ntea\ncat\nsun\n")
    nltk.data.path[:] = [str(data)]
    nltk.download = lambda *_, **__: True


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Handler(BaseHTTPRequestHandler):
    """A stand-in for vLLM, whose tokens are bytes. Its server's `policy` gives each reply, or None for an error."""

    def do_POST(self):
        if self.path != "/v1/chat/completions":
            return self.send(404, "application/json", "{}")
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = "." if request.get("max_tokens") == 1 else self.server.policy(request)  # 1 is the probe at the start
        if text is None:
            return self.send(400, "application/json", '{"error": {"message": "out of order"}}')
        rendered = "".join(f"<{m['role']}>{m['content']}\0" for m in request["messages"]) + "<assistant>"
        prompt, completion = list(rendered.encode()), list(f"{text}\0".encode())
        message = {"role": "assistant", "content": text}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(completion)}
        usage["total_tokens"] = len(prompt) + len(completion)
        reply = {"id": "r", "created": 0, "model": "m", "usage": usage}
        choice = {"index": 0, "finish_reason": "stop"}
        if request.get("stream"):
            reply.update(object="chat.completion.chunk", choices=[{**choice, "delta": message}])
            return self.send(200, "text/event-stream", f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n")
        if request.get("return_token_ids"):
            choice.update(token_ids=completion, logprobs={"content": [{"logprob": -0.5}] * len(completion)})
        reply.update(object="chat.completion", choices=[{**choice, "message": message}], prompt_token_ids=prompt)
        return self.send(200, "application/json", json.dumps(reply))

    def send(self, status, kind, body):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def engine():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
