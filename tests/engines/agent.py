"""An `interpose serve` to drive, and an agent to drive it with."""

from __future__ import annotations

import json
import os
import subprocess
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

TOOLS = Path(os.environ["INTERPOSE_TOOLS"])
MODEL = TOOLS / "smollm2"
TEMPLATES = TOOLS / "templates/trl/chat_templates"
INTERPOSE = Path(__file__).parents[2] / "bin/interpose"

SYNTHETIC = "curl: network is unreachable"
POLICY = f"""
from interpose import ToolMessage, on_response

@on_response
def no_network(response):
    return [ToolMessage(call.id, {SYNTHETIC!r}) for call in response.tool_calls if "curl" in call.command]
"""
BASH = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": "Run a shell command.",
        "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
    },
}


def post(url: str, body: Any, key: str = "") -> Any:
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=600) as reply:
        return json.loads(reply.read() or "null")


@contextmanager
def running(*args: Any, **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen([str(arg) for arg in args], text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def export(db: Path, form: str) -> list[Any]:
    lines = subprocess.check_output([INTERPOSE, "export", "--db", db, "--format", form], text=True)
    return [json.loads(line) for line in lines.splitlines()]


class Rollout:
    """One rollout of a running server, and the history of its agent."""

    def __init__(self, server: dict[str, str], db: Path) -> None:
        self.server, self.db = server, db
        self.opened = post(server["url"] + "/api/rollouts", {}, server["admin_key"])
        self.history: list[Any] = []

    def say(self, text: str, **settings: Any) -> Any:
        """Answer each waiting call with text, or say it as the user. Return the reply."""
        calls = self.history[-1].get("tool_calls") if self.history else None
        self.history += [{"role": "tool", "tool_call_id": call["id"], "content": text} for call in calls or []]
        if not calls:
            self.history.append({"role": "user", "content": text})
        body = {"model": "smol", "messages": self.history, "tools": [BASH], **settings}
        reply = post(self.opened["url"] + "/v1/chat/completions", body, self.opened["api_key"])
        self.history.append(reply["choices"][0]["message"])
        return self.history[-1]

    def seal(self) -> tuple[Any, list[Any]]:
        """Return the exported trace and rows."""
        post(f"{self.server['url']}/api/rollouts/{self.opened['id']}/seal", {"reward": 1}, self.server["admin_key"])
        return export(self.db, "trace")[0], export(self.db, "samples")


def sampled_spans(row: Any) -> list[tuple[int, int]]:
    """Return where each run of mask 1 starts and ends."""
    mask = [0, *row["loss_mask"], 0]
    edges = [i for i in range(len(mask) - 1) if mask[i] != mask[i + 1]]
    return list(zip(edges[::2], edges[1::2]))
