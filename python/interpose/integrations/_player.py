"""What the plug-ins share: a server on the trainer's model, and groups of rollouts from it."""

from __future__ import annotations

import hashlib
import json
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .. import _rows
from .._async import AsyncServer, _in_thread
from .._client import Run, Server
from .._tasks import SHAPING
from ..records import Episode, Row

# Where the trainer sets none of these, they are turned off. Otherwise an agent's request, or the model's
# generation_config.json, would make the policy other than the one that the trainer computes.
_NEUTRAL = {
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": None,
}


class Player:
    """A server that captures and splices on one model. `hidden` names the trainer's data, which holds the answers."""

    def __init__(self, model_url: str, settings: Mapping[str, Any], hidden: Iterable[str] = ()) -> None:
        flags = {"model_url": model_url, "engine": "vllm", "splice": True, "concurrency": 64, **settings}
        self._options = {name: flags.pop(name) for name in (*SHAPING, "traces") if name in flags}
        self._options["hide"] = [path for path in map(os.path.expanduser, hidden) if os.path.exists(path)]
        self._sampling = flags.pop("sampling", {})
        self.server = Server.start(**flags)

    def _request(self, task: Mapping[str, Any], n: int, sampling: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
        chosen = {name: value for name, value in sampling.items() if value is not None or name not in _NEUTRAL}
        sampling = {**_NEUTRAL, **chosen, **self._sampling}
        hide = [*self._options["hide"], *options.get("hide", ())]
        return {**self._options, **options, "tasks": [_named(task)], "n": n, "sampling": sampling, "hide": hide}

    def start(self, task: Mapping[str, Any], n: int, sampling: Mapping[str, Any], options: Mapping[str, Any]) -> Run:
        """Start a group of n rollouts, with further options of `Server.run`."""
        return self.server.run(**self._request(task, n, sampling, options))

    async def play(self, task: Mapping[str, Any], n: int, sampling: Mapping[str, Any]) -> list[Episode]:
        """Return a finished group. Cancelling this ends its rollouts."""
        episodes = AsyncServer(self.server).run(**self._request(task, n, sampling, {}))
        return checked([episode async for episode in episodes])

    @staticmethod
    async def open(model_url: str, settings: Mapping[str, Any], hidden: Iterable[str] = ()) -> Player:
        """Start off the event loop, which must be free to answer the server's first request to the model."""
        return await _in_thread(lambda: Player(model_url, settings, hidden), undo=lambda player: player.server.close())


def _named(task: Mapping[str, Any]) -> dict[str, Any]:
    """Return a trainer's row as JSON has it. Without an ID it gets a hash of itself, the same in every epoch."""
    text = json.dumps(dict(task), default=_plain)
    return {"id": hashlib.sha256(text.encode()).hexdigest()[:12], **json.loads(text)}


def _plain(value: Any) -> Any:
    """An array becomes a list, and what is no data becomes null."""
    return value.tolist() if hasattr(value, "tolist") else None


def checked(group: list[Episode]) -> list[Episode]:
    """Warn of what a trainer would pass over in silence."""
    for episode in group:
        if episode.reward is None and episode.status != "interrupted":
            why = (
                f"{episode.status}, {episode.cause}" if episode.cause else "nothing scored it: give a check or a scorer"
            )
            _rows.warn_once(f"a rollout has no reward, and is not trained on ({why})")
        if any(row.reward != episode.reward for row in episode.rows):
            _rows.warn_once("an agent has a reward of its own, and this trainer gives all rows the rollout's")
        if len({row.model for row in episode.rows}) > 1:
            _rows.warn_once("a rollout has rows of several models, and all train this one: set `model`, or `frozen`")
    return group


def filled(group: Sequence[Episode], pad_token_id: int) -> list[list[Row]]:
    """Return at least one row of each rollout, all with its reward, for a trainer that can leave none out.

    A rollout without a reward gets the mean of the others, which leaves the baseline where it is. It has only a blank
    row then, as has one in which nothing trains.
    """
    rewards = [episode.reward for episode in group if episode.reward is not None]
    baseline = statistics.fmean(rewards) if rewards else 0.0
    like = next((row for episode in group for row in episode.rows), None)
    rollouts = []
    for episode in group:
        rows = episode.rows if episode.reward is not None else []
        reward = baseline if episode.reward is None else episode.reward
        rollouts.append([replace(row, reward=reward) for row in rows or [_blank(episode, like, pad_token_id)]])
    return rollouts


def rewarded(group: Sequence[Episode]) -> int:
    """Count the rollouts that have a reward. Trainers give one that is left alone its whole reward as its advantage."""
    return sum(episode.reward is not None for episode in group)


def _blank(episode: Episode, like: Row | None, pad_token_id: int) -> Row:
    """Return two masked tokens. They are those of another row if there is one, so that they have its routing."""
    blank = Row(episode.id, episode.status, [pad_token_id] * 2, [0, 0], [0.0, 0.0], model_versions=["0"])
    if not like:
        return blank
    kept_sets: list[list[int]] = [[], []] if like.kept_sets else []
    routing = _rows.first_routing(like)
    return replace(
        blank,
        token_ids=like.token_ids[:2],
        model_versions=like.model_versions[:1],
        kept_sets=kept_sets,
        routed_experts=routing,
    )


def response_start(row: Row) -> int:
    """Return where a row's response begins, if it is a blank one too."""
    return _rows.response_start(row) if 1 in row.loss_mask else 1
