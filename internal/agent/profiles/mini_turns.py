"""mini-swe-agent's own loop, with a task's system prompt and its further user turns."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from minisweagent.agents.default import DefaultAgent

Message = dict[str, Any]

# This file has been found, and the policy's commands must not inherit the path.
os.environ.pop("PYTHONPATH", None)
SAVED = Path(os.environ["INTERPOSE_HOME"], "mini-messages.json")


class Agent(DefaultAgent):
    def run(self, task: str = "", **kwargs: Any) -> Message:
        self.prompt = sys.stdin.read()
        self.started = False
        result: Message = super().run(self.prompt, **kwargs)
        SAVED.write_text(json.dumps([m for m in self.messages if m["role"] != "exit"]))
        return result

    def query(self) -> Message:
        if not self.started:
            self.started = True
            self.messages: list[Message] = self.opening()
        reply: Message = super().query()
        return reply

    def opening(self) -> list[Message]:
        """The messages that this user turn starts from."""
        if os.environ["INTERPOSE_TURN"] == "1":
            if system := os.environ.get("INTERPOSE_SYSTEM_FILE"):
                self.messages[0]["content"] = Path(system).read_text()
            return self.messages
        earlier: list[Message] = json.loads(SAVED.read_text())
        # The loop stops at the command that submits, and gives that reply no results.
        calls = earlier[-1].get("tool_calls") or []
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "The work was submitted."} for call in calls]
        return [*earlier, *results, {"role": "user", "content": self.prompt}]
