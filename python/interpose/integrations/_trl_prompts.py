"""TRL gives a plug-in a row's prompt and none of its other columns. So a prompt can carry a whole task."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any


def prompt_of(task: Mapping[str, Any], hidden: Sequence[str]) -> list[dict[str, str]]:
    """Return a conversation that stands for the task. Its text is only for TRL's logs."""
    label = task["prompt"] if isinstance(task.get("prompt"), str) else str(task.get("id", ""))
    return [{"role": "user", "content": label, "interpose": json.dumps([task, list(hidden)])}]


def task_of(prompt: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the task of any prompt, and the files to hide from its agent."""
    if isinstance(prompt, list) and prompt[0].get("interpose"):
        task, hidden = json.loads(prompt[0]["interpose"])
        return task, hidden
    return {"prompt": prompt}, []
