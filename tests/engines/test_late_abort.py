"""SGLang says "abort" of a reply that ended in the step that the abort met. A relay makes that happen every time."""

import json
import threading
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from test_real import check_logprobs, teach, text_of


@contextmanager
def relay(url, aborts, paths):
    """Passes requests to url, and notes their paths. The first chat reply after `aborts` is set is called aborted."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            paths.append(self.path)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
            request = urllib.request.Request(url + self.path, body, {"Content-Type": "application/json"})
            with urllib.request.urlopen(request) as answer:
                reply = json.load(answer)
            if aborts.is_set() and self.path == "/v1/chat/completions":
                aborts.clear()
                reply["choices"][0]["finish_reason"] = "abort"
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.sglang
@pytest.mark.parametrize("flags", [["--splice"], []])
def test_a_reply_that_ended_as_it_was_aborted_does_not_go_on(sglang, rollout, reference, flags):
    aborts, paths = threading.Event(), []
    with relay(sglang, aborts, paths) as url:
        agent = rollout("--model-url", url, "--engine", "sglang", *flags)
        teach(agent)
        aborts.set()
        paths.clear()
        [call] = agent.say("Run ls d.org", temperature=0, max_tokens=40)["tool_calls"]
        assert paths.count("/v1/chat/completions") == 1
        agent.say("D", temperature=0, max_tokens=40)
        trace, rows = agent.seal()

    first = trace["model_calls"][0]
    assert "d.org" in call["function"]["arguments"] and first["finish_reason"] == "tool_calls"
    assert len(first["retries"]) == 1
    sampled = [token for token, trains in zip(rows[0]["token_ids"], rows[0]["loss_mask"]) if trains]
    assert text_of(sampled[: first["usage"]["completion_tokens"]]).endswith("</tool_call><|im_end|>")
    check_logprobs(rows, reference)
