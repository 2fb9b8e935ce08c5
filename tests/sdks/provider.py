"""A scripted upstream for all four APIs, which holds each request to the SDKs' own types."""

import json
import time
from collections.abc import Iterator
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from anthropic.types import message_create_params
from google.genai import types
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

SIGNATURE = "opaquec2lnbmVkAA"  # Google's SDK decodes it as base64
GENERATE = "/v1beta/models/policy:generateContent"


class GenerateParams(BaseModel):
    model_config = ConfigDict(extra="forbid")
    contents: list[types.Content]
    system: types.Content | None = Field(None, alias="systemInstruction")
    tools: list[types.Tool] = []
    config: types.GenerationConfig | None = Field(None, alias="generationConfig")


PARAMS = {
    GENERATE: GenerateParams,
    "/v1/chat/completions": completion_create_params.CompletionCreateParamsNonStreaming,
    "/v1/messages": message_create_params.MessageCreateParamsNonStreaming,
    "/v1/responses": response_create_params.ResponseCreateParamsNonStreaming,
}


@cache
def adapter(path):
    return TypeAdapter(PARAMS[path])


def force(value):
    """Walks a validated value, as pydantic checks an Iterable only when it is read."""
    if isinstance(value, (dict, list, Iterator)):
        for child in value.values() if isinstance(value, dict) else value:
            force(child)


def chat(text="", thought="", calls=(), cut=False):
    message = {"role": "assistant", "content": text or None}
    if thought:
        message["reasoning_content"] = thought
    if calls:
        message["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in calls
        ]
    reason = "length" if cut else "tool_calls" if calls else "stop"
    return {
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {"prompt_tokens": 11, "completion_tokens": 5, "total_tokens": 16},
    }


def messages(text="", thought="", calls=(), cut=False):
    blocks = [{"type": "thinking", "thinking": thought, "signature": SIGNATURE}] if thought else []
    blocks += [{"type": "text", "text": text}] if text else []
    blocks += [{"type": "tool_use", "id": id, "name": name, "input": json.loads(args)} for id, name, args in calls]
    reason = "max_tokens" if cut else "tool_use" if calls else "end_turn"
    return {"content": blocks, "stop_reason": reason, "usage": {"input_tokens": 11, "output_tokens": 5}}


def responses(text="", thought="", calls=(), cut=False):
    items = []
    if thought:
        summary = [{"type": "summary_text", "text": thought}]
        items.append({"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": SIGNATURE})
    if text:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        items.append({"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content})
    items += [
        {"type": "function_call", "id": "fc_" + id, "call_id": id, "name": name, "arguments": arguments}
        for id, name, arguments in calls
    ]
    status = "incomplete" if cut else "completed"
    return {"output": items, "status": status, "usage": {"input_tokens": 11, "output_tokens": 5}}


def gemini(text="", thought="", calls=(), cut=False):
    parts = [{"text": thought, "thought": True}] if thought else []
    parts += [{"text": text}] if text else []
    parts += [{"functionCall": {"id": id, "name": name, "args": json.loads(args)}} for id, name, args in calls]
    if thought:
        parts[-1]["thoughtSignature"] = SIGNATURE
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "MAX_TOKENS" if cut else "STOP"}
    return {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 11, "candidatesTokenCount": 5}}


WRITERS = {"/v1/chat/completions": chat, "/v1/messages": messages, "/v1/responses": responses, GENERATE: gemini}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path in ("/v1/messages/count_tokens", "/v1/responses/input_tokens"):
            return self.answer(200, {"input_tokens": 42})
        if self.path not in WRITERS:
            return self.answer(404, {})
        try:
            force(adapter(self.path).validate_python(request))
        except ValidationError as error:
            return self.answer(400, {"error": {"message": f"not a valid request: {error}"}})
        self.server.requests.append(request | {"model": "policy"} if self.path == GENERATE else request)
        turn = dict(self.server.turns.pop(0))
        time.sleep(turn.pop("delay", 0))
        if "error" in turn:
            return self.answer(400, {"error": {"message": turn["error"]}})
        return self.answer(200, WRITERS[self.path](**turn))

    def answer(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.play()

    def play(self, *turns):
        self.turns, self.requests = list(turns), []
