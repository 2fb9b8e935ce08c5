"""`stop_after` for a run that spans several servers, none of which sees all its rollouts."""

from __future__ import annotations

import re

from ._http import ServerError
from .records import Summary

# The IDs, ports and times by which reports of one fault differ.
_PARTICULARS = re.compile(r"[\w-]*\d[\w-]*")


class Streaks:
    """Finds jobs in a row that failed in the same way, by the rule of internal/run/streak.go."""

    def __init__(self, task_of: list[int], limit: int | None) -> None:
        self._task_of = task_of
        self._limit = limit
        self._tasks = min(3, len(set(task_of)))  # One broken task is no reason to stop.
        self._ways: dict[int, str] = {}

    def add(self, job: int, result: Summary) -> None:
        """Raise ServerError if the result's streak is long enough to stop for."""
        trouble = _trouble(result)
        if not trouble or not self._limit:
            return
        way = self._ways[job] = _PARTICULARS.sub("#", trouble)[:200]
        first, end = job, job + 1
        while self._ways.get(first - 1) == way:
            first -= 1
        while self._ways.get(end) == way:
            end += 1
        if end - first >= self._limit and len(set(self._task_of[first:end])) >= self._tasks:
            count = end - first
            raise ServerError(f"stopped early, because {count} rollouts in a row failed in the same way: {trouble}")


def _trouble(result: Summary) -> str:
    if result.status == "failed":
        return f"{result.cause}: {result.reason}"
    scores_stand = result.reward is not None and "scorer_fault" not in result.scores  # only a metric is missing
    if result.score_errors and result.status != "terminated" and not scores_stand:
        return ": ".join(min(result.score_errors.items()))
    return ""
