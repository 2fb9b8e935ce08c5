"""`Engine`: a function from tokens to tokens, served on the routes of vLLM that interpose uses."""

from __future__ import annotations

import base64
import io
import json
import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from ._generate import Batches, Generation, Prompt, one_by_one
from ._rows import warn_once
from ._template import JSON, Refusal, Template

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed")
_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
_NOT_KEPT_TO = ("stop", "stop_token_ids", "min_tokens", "logit_bias", "bad_words")
_ROUTING_OFFSET = "routed_experts_prompt_start"
# interpose has a finished reply parsed without its last token, and some parsers need that. It comes back in this field.
_LAST = "last_token_ids"


class Engine:
    """A model server on loopback. Give its `url` to `Server.start`, with `engine="vllm"` and, if you like, `splice`.

    `generate` takes a `Prompt` and returns a `Generation`. It is called from many threads at once, or, if it is
    `async`, on the event loop on which the engine was made. With `batched`, it takes a list and returns a list.

    `tokenizer` is from transformers. `context_window` is the most tokens that a prompt and its reply may have.
    """

    def __init__(
        self,
        generate: Callable[[Any], Any],
        tokenizer: Any,
        *,
        context_window: int | None = None,
        batched: bool = False,
        name: str = "policy",
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        window = context_window or getattr(tokenizer, "tokenizer", tokenizer).model_max_length
        call = Batches(generate) if batched else one_by_one(generate)
        self._http = _Http(_Routes(call, Template(tokenizer, chat_template_kwargs or {}), name, min(window, 1 << 30)))
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, name="interpose-engine", daemon=True).start()

    def close(self) -> None:
        """Stop listening."""
        self._http.shutdown()
        self._http.server_close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Routes:
    """A chat completion is three steps: render, generate and parse. To splice, interpose takes them one by one."""

    def __init__(self, generate: Callable[[Prompt], Generation], template: Template, name: str, window: int) -> None:
        self._generate, self._template, self._name, self._window = generate, template, name, window
        # A tokenizer names one end token. A model may have more, which show in the replies that it finishes.
        self._end_tokens = {template.end_token}
        self._inner_tokens: set[int] = set()  # Those that a finished reply went on from.

    def answer(self, path: str, request: JSON, rollout_id: str) -> JSON | None:
        if path == "/v1/chat/completions":
            return self._chat(request, rollout_id)
        if path == "/v1/chat/completions/render":
            return self._render(request)
        if path == "/inference/v1/generate":
            return self._sample(request, rollout_id)
        if path == "/v1/chat/completions/derender":
            return self._parse(request["chat_request"], request["generate_response"]["choices"][0])
        if path == "/tokenize":
            return {"count": len(self._template.render(request))}
        if path in ("/v1/models", "/health"):
            return {"data": [{"id": self._name, "max_model_len": self._window}]}
        return None

    def _chat(self, request: JSON, rollout_id: str) -> JSON:
        rendered = self._render(request)
        generated = self._sample(rendered, rollout_id)
        choice = generated["choices"][0]
        del choice[_LAST]
        message = self._template.parse(request, rendered["token_ids"], choice["token_ids"])
        finish = choice["finish_reason"]
        if finish == "stop" and "tool_calls" in message:
            finish = "tool_calls"
        choices = [{**choice, "message": message, "finish_reason": finish}]
        return {**generated, "object": "chat.completion", "choices": choices, "prompt_token_ids": rendered["token_ids"]}

    def _parse(self, request: JSON, choice: JSON) -> JSON:
        message = self._template.parse(request, self._template.render(request), choice["token_ids"] + choice[_LAST])
        return {"choices": [{"index": 0, "message": message, "finish_reason": choice["finish_reason"]}]}

    def _render(self, request: JSON) -> JSON:
        asked = {
            **{name: request.get(name) for name in _NOT_KEPT_TO},
            "tool_choice": request.get("tool_choice") not in (None, "auto", "none"),
            "response_format": (request.get("response_format") or {}).get("type", "text") != "text",
        }
        for name in filter(asked.get, asked):
            raise Refusal(f"an Engine cannot keep to `{name}`: take it out of requests with --sampling {name}=null")
        names = (*_SAMPLING, *_PENALTIES, _ROUTING_OFFSET)
        settings = {name: request[name] for name in names if request.get(name) is not None}
        settings["max_tokens"] = request.get("max_completion_tokens") or request.get("max_tokens") or self._window
        return {"token_ids": self._template.render(request), "sampling_params": settings}

    def _sample(self, request: JSON, rollout_id: str) -> JSON:
        ids, sampling = request["token_ids"], dict(request["sampling_params"])
        if len(ids) >= self._window:
            raise Refusal(
                f"This model's maximum context length is {self._window} tokens. "
                f"However, your request has {len(ids)} input tokens."
            )
        max_tokens = min(sampling.pop("max_tokens"), self._window - len(ids))
        routing_offset = sampling.pop(_ROUTING_OFFSET, 0)
        made = self._generate(Prompt(list(ids), max_tokens, sampling, rollout_id))
        sampled = [int(token) for token in made.token_ids]
        if len(made.logprobs) != len(sampled) or len(sampled) > max_tokens:
            raise ValueError(
                f"generate returned {len(sampled)} ids and {len(made.logprobs)} logprobs, of {max_tokens=}"
            )

        finish: str = made.finish_reason
        if finish == "abort":
            sampled, finish = self._after_abort(sampled, max_tokens)
        else:
            self._learn_ends(sampled, finish)
        past_the_end = len(made.token_ids) - len(sampled)
        texts = self._template.texts(sampled)
        entries = [{"token": text, "logprob": float(logprob)} for text, logprob in zip(texts, made.logprobs)]
        choice = {"index": 0, "token_ids": sampled, "logprobs": {"content": entries}, "finish_reason": finish}
        choice[_LAST] = sampled[-1:] if finish == "stop" else []
        if made.version is not None:
            choice["weight_versions"] = [{"version": str(made.version), "start": 0, "end": len(sampled)}]
        if made.kept_sets is not None:
            kept_sets = made.kept_sets[: len(made.kept_sets) - past_the_end]
            choice["sampling_mask"] = [[int(token) for token in kept] for kept in kept_sets]
        if made.routed_experts is not None:
            choice["routed_experts"] = _npy(made.routed_experts[routing_offset : len(ids) + len(sampled) - 1])
        usage = {"prompt_tokens": len(ids), "completion_tokens": len(sampled)}
        return {"model": self._name, "choices": [choice], "usage": usage}

    def _learn_ends(self, sampled: list[int], finish: str) -> None:
        self._inner_tokens.update(sampled[:-1])
        if finish == "stop" and sampled and self._template.is_special(sampled[-1]):
            self._end_tokens.add(sampled[-1])

    def _after_abort(self, sampled: list[int], max_tokens: int) -> tuple[list[int], str]:
        """Return the tokens that count, and how they finish. An engine may say "abort" of a reply that had ended."""
        for at, token in enumerate(sampled):
            if token in self._end_tokens:  # A speculative step may have added more.
                return sampled[: at + 1], "stop"
        if len(sampled) == max_tokens:
            return sampled, "length"
        for token in set(sampled) - self._inner_tokens:
            if self._template.is_special(token):
                warn_once(
                    f"an aborted reply goes on past the special token {token}, which no finished reply has had. "
                    'If it ends a turn, have generate return finish_reason "stop" at it'
                )
        return sampled, "abort"


def _npy(array: Any) -> str:
    import numpy

    file = io.BytesIO()
    numpy.save(file, numpy.ascontiguousarray(array, dtype=numpy.int32))
    return base64.b64encode(file.getbuffer()).decode()


class _Http(ThreadingHTTPServer):
    request_queue_size = 4096

    def __init__(self, routes: _Routes) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.routes = routes


class _Handler(BaseHTTPRequestHandler):
    server: _Http

    def do_POST(self) -> None:
        try:
            request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            reply = self.server.routes.answer(self.path, request, self.headers.get("X-Session-Id", ""))
            status, reply = (200, reply) if reply else (404, _error("there is no such route"))
        except Refusal as refusal:
            status, reply = 400, _error(str(refusal))
        except Exception as error:
            logging.getLogger("interpose").exception("the Engine's request failed")
            status, reply = 503, _error(f"{type(error).__name__}: {error}")
        body = json.dumps(reply, separators=(",", ":")).encode()
        with suppress(ConnectionError):  # The rollout has ended meanwhile.
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_: Any) -> None:
        """Requests are in the trace."""


def _error(message: str) -> JSON:
    return {"error": {"message": message}}
