"""From a chat request to token ids, and from sampled ids to a message. transformers and TRL do the work."""

from __future__ import annotations

import copy
import json
import threading
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ._rows import warn_once

JSON = dict[str, Any]


class Refusal(Exception):
    """A request that cannot be served as it is."""


class Template:
    """A tokenizer's chat template, and the parser that belongs to it."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        try:
            from trl.chat_template_utils import add_response_schema, parse_response
        except ImportError as error:
            raise ImportError("an Engine parses replies with TRL: pip install 'interpose[engine]'") from error
        # A tokenizer cannot be used by two threads at once, and the trainer goes on using its own.
        self._tokenizer = copy.deepcopy(getattr(tokenizer, "tokenizer", tokenizer))
        self._lock = threading.Lock()
        self._options = options
        self._parse = parse_response
        self.end_token: int | None = self._tokenizer.eos_token_id
        self._special = {
            id: token.content for id, token in self._tokenizer.added_tokens_decoder.items() if token.special
        }
        if not self._parses():
            with suppress(ValueError):  # A model that gets no tools can do without.
                add_response_schema(self._tokenizer)

    def _parses(self) -> bool:
        return any(getattr(self._tokenizer, name, None) for name in ("response_template", "response_schema"))

    def render(self, request: JSON) -> list[int]:
        """Return the ids of a request's prompt."""
        tools = request.get("tools") or None
        if tools and not self._parses():
            raise Refusal("no parser is known for this chat template's tool calls: set tokenizer.response_template")
        messages = [_for_template(message) for message in request["messages"]]
        options = {**self._options, **request.get("chat_template_kwargs", {})}
        try:
            with self._lock:
                ids = self._tokenizer.apply_chat_template(
                    messages, tools=tools, add_generation_prompt=True, tokenize=True, return_dict=False, **options
                )
        except Exception as error:  # A template raises what it likes.
            raise Refusal(str(error)) from error
        return list(ids)

    def parse(self, request: JSON, prompt: list[int], sampled: list[int]) -> JSON:
        """Return the assistant message that was sampled. A call that cannot be parsed stays text."""
        with self._lock:
            text = self._tokenizer.decode(sampled, skip_special_tokens=True)
            if not self._parses() or not sampled:
                return {"role": "assistant", "content": text}
            parsed = self._parse(self._tokenizer, sampled, prefix=prompt, tools=request.get("tools"))
        end = self._special.get(sampled[-1], "")  # A parser knows only the usual ones.
        message = {"role": "assistant", "content": parsed["content"].removesuffix(end)}
        reasoning = (parsed.get("reasoning_content") or parsed.get("thinking") or "").removesuffix(end)
        if reasoning:
            message["reasoning_content"] = reasoning

        calls, rest = parsed.get("tool_calls"), text.replace(reasoning, "", 1)
        names = [tool["function"]["name"] for tool in request.get("tools") or ()]
        if calls and request.get("tool_choice") == "none":
            message["content"] = rest
        elif calls:
            message["tool_calls"] = [_for_agent(call["function"]) for call in calls]
        elif not message["content"] and any(name in rest for name in names):
            warn_once("a reply names a tool in a form that the parser passes over: see tokenizer.response_template")
            message["content"] = rest
        return message

    def is_special(self, token: int) -> bool:
        return token in self._special

    def texts(self, ids: Sequence[int]) -> list[str]:
        """Return the text of each token."""
        with self._lock:
            return [self._tokenizer.decode([token]) for token in ids]


def _for_template(message: JSON) -> JSON:
    """Templates take text as a string, and a call's arguments as an object."""
    message = {**message, "content": message.get("content") or ""}
    if not isinstance(message["content"], str):
        raise Refusal("an Engine takes only text, and this conversation has a picture or a file: use vLLM or SGLang")
    for call in message.get("tool_calls", ()):
        if isinstance(text := call["function"]["arguments"], str):
            try:
                call["function"]["arguments"] = json.loads(text or "{}")
            except ValueError as error:
                raise Refusal(f"the arguments of a tool call are not valid JSON: {error}") from error
    return message


def _for_agent(function: JSON) -> JSON:
    arguments = json.dumps(function.get("arguments") or {}, ensure_ascii=False)
    call_id = "call_" + uuid.uuid4().hex[:24]
    return {"id": call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
