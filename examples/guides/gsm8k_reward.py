"""GSM8K's own rule: the answer is the number after ####. A reply's is the last number in it."""

from __future__ import annotations

import re
from typing import Any

from interpose import reward


def last_number(text: str) -> float | None:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


@reward
def correct(task: dict[str, Any], answer: str) -> bool:
    return last_number(answer) == last_number(task["answer"])


@reward(weight=0.1)
def answered(answer: str) -> bool:
    return last_number(answer) is not None
