"""TRL gives a plug-in a row's prompt and none of its other columns. So a prompt can carry a whole task."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any


def prompt_of(task: Mapping[str, Any], options: Mapping[str, Any]) -> list[dict[str, str]]:
    """Return a conversation that stands for the task and the options that shape it. Its text is only for TRL's logs."""
    label = task["prompt"] if isinstance(task.get("prompt"), str) else str(task.get("id", ""))
    return [{"role": "user", "content": label, "interpose": json.dumps([task, options])}]


def task_of(prompt: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the task of any prompt, and the options of its run."""
    if isinstance(prompt, list) and prompt[0].get("interpose"):
        task, options = json.loads(prompt[0]["interpose"])
        return task, options
    return {"prompt": prompt}, {}
