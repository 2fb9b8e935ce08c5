"""The reward of both arms. It cannot tell how the answer was found."""

from __future__ import annotations

from typing import Any

from interpose import reward


@reward
def correct(task: dict[str, Any], answer: str) -> bool:
    return answer.strip() == task["answer"]
