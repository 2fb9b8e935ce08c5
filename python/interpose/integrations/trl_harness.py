"""TRL's `HarnessAsyncGRPOTrainer`: pass `harness_session_factory=partial(Sessions, model_url=…)`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from openenv.core.harness import TrainingTrace, TrainingTurn, VerifyResult

from .._client import Run
from ..records import Episode, Row
from ._player import Player, checked
from ._trl_prompts import task_of

__all__ = ["Sessions"]


class Sessions:
    """Runs a rollout for each session that TRL asks for. `model_url` is that of the trainer's vLLM server."""

    def __init__(self, *, model_url: str, sampling: Mapping[str, Any], **settings: Any) -> None:
        self._player = Player(model_url, settings)
        self._sampling = sampling
        self.model: str | None = None
        """TRL sets this to the name of its latest LoRA adapter."""

    def create(self, task: Any, seed: int | None = None, episode_id: str | None = None) -> _Session:
        if self.model:
            raise ValueError("interpose cannot follow TRL's LoRA adapters by name: have TRL merge them into the model")
        task, options = task_of(task)
        return _Session(self._player.start(task, 1, self._sampling, options))


class _Session:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._episode: Episode | None = None

    def wait_for_completion(self, timeout_s: float | None = None) -> int:
        [self._episode] = checked(list(self._run))
        return int(self._episode.reward is None)

    def fetch_training_trace(self) -> Any:
        assert self._episode
        if any(row.images for row in self._episode.rows):
            raise ValueError("TRL's harness trainer takes no pictures, and this rollout has some")
        rows = self._episode.rows if self._episode.reward is not None else []
        return TrainingTrace(turns=[turn for row in rows for turn in _turns(row)])

    def verify(self, transcript: Any, final_state: Any = None) -> Any:
        assert self._episode
        return VerifyResult(env_reward=self._episode.reward, done=True)

    def close(self) -> None:
        if not self._episode:
            self._run.cancel()


def _turns(row: Row) -> Iterator[Any]:
    """Yield each stretch of trained tokens with all that precedes it. TRL joins them into the row again."""
    start = 0
    for trains, stretch in groupby(row.loss_mask):
        end = start + len(list(stretch))
        if trains:
            yield TrainingTurn(
                node_id=f"{row.row}.{start}",
                prompt_token_ids=row.token_ids[:start],
                completion_token_ids=row.token_ids[start:end],
                per_token_logps=[min(float(logprob), 0.0) for logprob in row.logprobs[start:end]],
                loss_mask=[0] * start + [1] * (end - start),
            )
        start = end
