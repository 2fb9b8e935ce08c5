"""A stand-in for vLLM and SGLang: their routes, a real tokenizer and real chat templates, and scripted replies."""

from __future__ import annotations

import json
import random
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import jinja2.sandbox
from agent import MODEL, TEMPLATES
from tokenizers import Tokenizer


@dataclass(frozen=True)
class Family:
    """How the models of one template write a turn. THOUGHT, TEXT and COMMAND are filled in."""

    template: str
    special: str
    call: str
    text: str
    # What the template puts between the model's end token and a result, and a user's message.
    before_result: str
    before_user: str


CHATML = "<|im_start|> <|im_end|> <think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
FAMILIES = [
    Family(
        "qwen3",
        CHATML,
        '<think>\nTHOUGHT\n</think>\n\n<tool_call>\n{"name":"bash","arguments":{"command":"COMMAND"}}\n</tool_call><|im_end|>',
        "<think>\nTHOUGHT\n</think>\n\nTEXT<|im_end|>",
        "\n<|im_start|>user\n<tool_response>\n",
        "\n<|im_start|>user\n",
    ),
    Family(  # its generation prompt opens the thought
        "qwen3_5_think",
        CHATML,
        "THOUGHT\n</think>\n\n<tool_call>\n<function=bash>\n<parameter=command>\nCOMMAND\n</parameter>\n"
        "</function>\n</tool_call><|im_end|>",
        "THOUGHT\n</think>\n\nTEXT<|im_end|>",
        "\n<|im_start|>user\n<tool_response>\n",
        "\n<|im_start|>user\n",
    ),
    Family(  # its end token is the next role's marker
        "glm4moe",
        "[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> <think> </think> <tool_call> </tool_call>",
        "\n<think>THOUGHT</think>\n<tool_call>bash\n<arg_key>command</arg_key>\n<arg_value>COMMAND</arg_value>\n"
        "</tool_call><|observation|>",
        "\n<think>THOUGHT</think>\nTEXT<|user|>",
        "\n<tool_response>\n",
        "\n",
    ),
    Family(
        "llama3_1",
        "<|start_header_id|> <|end_header_id|> <|eot_id|>",
        '{"name":"bash","parameters":{"command":"COMMAND"}}<|eot_id|>',
        "TEXT<|eot_id|>",
        '<|start_header_id|>ipython<|end_header_id|>\n\n"',
        "<|start_header_id|>user<|end_header_id|>\n\n",
    ),
]


@cache
def load(family: Family) -> tuple[Tokenizer, jinja2.Template]:
    tokenizer = Tokenizer.from_file(str(MODEL / "tokenizer.json"))
    tokenizer.add_special_tokens(family.special.split())
    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = json.dumps
    jinja.globals["strftime_now"] = datetime(2026, 1, 1).strftime
    return tokenizer, jinja.from_string((TEMPLATES / f"{family.template}.jinja").read_text())


class Engine(HTTPServer):
    """Plays script, in which "$ ..." is a call. log holds the prompt, completion and logprobs of each sample."""

    def __init__(self, kind: str, family: Family, script: list[str]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.kind, self.family, self.script = kind, family, list(script)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.log: list[tuple[list[int], list[int], list[float]]] = []
        self.parsed: dict[tuple[int, ...], Any] = {}
        self.dice = random.Random(0)
        self.tokenizer, self.template = load(family)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))

    def render(self, request: Any) -> list[int]:
        for message in request["messages"]:
            message["content"] = message.get("content") or ""
            for call in message.get("tool_calls", []):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return self.encode(
            self.template.render(messages=request["messages"], tools=request.get("tools"), add_generation_prompt=True)
        )

    def generate(self, prompt: list[int]) -> Any:
        probe = "Say hello." in self.decode(prompt)
        line = "Hello." if probe else self.script.pop(0)
        message: dict[str, Any] = {"role": "assistant", "content": line, "reasoning_content": "Let me think."}
        form = self.family.text
        if line.startswith("$ "):
            line, form = line[2:], self.family.call
            function = {"name": "bash", "arguments": json.dumps({"command": line})}
            message.update(content=None, tool_calls=[{"id": f"call_{len(self.log)}", "function": function}])
        # One token for each letter, which is not how the tokenizer would read the text.
        before, after = form.replace("THOUGHT", message["reasoning_content"]).replace("COMMAND", "TEXT").split("TEXT")
        ids = self.encode(before) + [i for letter in line for i in self.encode(letter)] + self.encode(after)
        logprobs = [-self.dice.random() for _ in ids]
        self.parsed[tuple(ids[:-1])] = message
        if not probe:
            self.log.append((prompt, ids, logprobs))

        choice: dict[str, Any] = {"index": 0, "finish_reason": "stop"}
        choice["logprobs"] = {"content": [{"logprob": logprob} for logprob in logprobs]}
        reply = {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}}
        if self.kind == "vllm":
            reply["prompt_token_ids"], choice["token_ids"] = prompt, ids
        else:
            choice["prompt_token_ids"], choice["response_token_ids"] = prompt, ids
            choice["meta_info"] = {"output_token_logprobs": [[p, i, None] for p, i in zip(logprobs, ids)]}
        return reply

    def parse(self, reply: Any, end: int | None = -1) -> Any:
        """Give reply the message of its ids up to end. vLLM's derender takes them all for text."""
        choice = reply["choices"][0]
        choice["message"] = self.parsed[tuple((choice.get("token_ids") or choice["response_token_ids"])[:end])]
        return reply

    def answer(self, path: str, request: Any) -> Any:
        route = f"{self.kind} {path}"
        if route == "vllm /v1/chat/completions":
            return self.parse(self.generate(self.render(request)))
        if route == "vllm /v1/chat/completions/render":
            return {"token_ids": self.render(request), "sampling_params": {"logprobs": 0}}
        if route == "vllm /inference/v1/generate":
            return self.generate(request["token_ids"])
        if route == "vllm /v1/chat/completions/derender":
            return self.parse(request["generate_response"], None)
        if route == "sglang /v1/chat/completions":
            return self.parse(self.generate(request.get("input_ids") or self.render(request)))
        if route == "sglang /v1/tokenize":
            return {"tokens": self.render(request)}
        return None


class Handler(BaseHTTPRequestHandler):
    server: Engine

    def do_GET(self) -> None:
        """Tell a router that this is a healthy worker of the model "smol"."""
        self.send_response(200)
        self.end_headers()
        names = {
            "model_path": "smol",
            "served_model_name": "smol",
            "data": [{"id": "smol", "owned_by": self.server.kind}],
        }
        self.wfile.write(json.dumps(names).encode())

    def do_POST(self) -> None:
        reply = self.server.answer(self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200 if reply else 404)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())
