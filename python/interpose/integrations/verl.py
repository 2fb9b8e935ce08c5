"""verl: name `AgentLoop` in the file of `actor_rollout_ref.rollout.agent.agent_loop_config_path`."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

from .. import _rows, _shapes
from .._engine import Engine
from .._generate import Generation, Prompt
from ..records import Row
from ._groups import Groups
from ._player import Player, filled, response_start, rewarded

__all__ = ["AgentLoop"]

_NOT_OF_THE_TASK = ("raw_prompt", "session_id", "uid", "global_steps")

# verl makes a loop for each rollout. Those of one worker and one entry of the file share a server.
_players: dict[str, asyncio.Future[Player]] = {}
_groups: Groups[list[Row]] = Groups()


class AgentLoop:
    """Runs a row of verl's dataset as a task. `settings` are the entry's own, and verl gives the rest."""

    def __init__(
        self, trainer_config: Any, server_manager: Any, tokenizer: Any, settings: Any = None, name: str = "", **_: Any
    ) -> None:
        self._config, self._client, self._tokenizer, self._name = trainer_config.config, server_manager, tokenizer, name
        self._rollout = self._config.actor_rollout_ref.rollout
        self._settings: Any = OmegaConf.to_container(OmegaConf.create(settings or {}), resolve=True)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        is_v1 = "session_id" in row
        task = {name: value for name, value in row.items() if name not in _NOT_OF_THE_TASK}
        task["prompt"] = row["raw_prompt"]
        sampling = {name: value for name, value in sampling_params.items() if name != "logprobs"}
        if sampling.get("top_p", 1) < 1 or sampling.get("top_k", -1) > 0:
            _rows.warn_once("verl takes no kept sets, so its logprobs are not those of top_p or top_k")
        key = row.get("uid") or object()
        rows = await _groups.member(key, None, partial(self._play, task, sampling, is_v1))
        if is_v1:
            return [AgentLoopOutput(**_shapes.verl(each, response_start(each))) for each in rows]
        return AgentLoopOutput(**self._bounded(_rows.largest(rows)))

    async def _play(self, task: dict[str, Any], sampling: dict[str, Any], is_v1: bool, n: int) -> list[list[Row]]:
        if self._name not in _players:
            _players[self._name] = asyncio.ensure_future(self._open())
        player = await asyncio.shield(_players[self._name])
        if n not in (self._rollout.n, self._rollout.val_kwargs.n):
            _rows.warn_once("a group is split between verl's workers, so a @group_reward sees each part alone")
        group = await player.play(task, n, {"max_tokens": self._rollout.response_length, **sampling})
        rollouts = filled(group, self._tokenizer.pad_token_id)
        # The newer trainer takes an empty list, which leaves the rollout out of its group.
        leaves_out = is_v1 and rewarded(group) != 1
        return [[] if leaves_out and episode.reward is None else rows for episode, rows in zip(group, rollouts)]

    async def _open(self) -> Player:
        data, rollout = self._config.data, self._rollout
        engine = Engine(
            self._generate,
            self._tokenizer,
            context_window=min(rollout.prompt_length + rollout.response_length, rollout.max_model_len or 1 << 30),
            chat_template_kwargs=dict(data.get("apply_chat_template_kwargs") or {}),
        )
        files = [data.train_files, data.val_files]
        hidden = [path for each in files for path in ([each] if isinstance(each, str) else each or [])]
        return await Player.open(engine.url, self._settings, hidden)

    async def _generate(self, prompt: Prompt) -> Generation:
        sampling = {**prompt.sampling, "max_tokens": prompt.max_tokens, "logprobs": True}
        made = await self._client.generate(prompt.rollout_id, prompt_ids=prompt.token_ids, sampling_params=sampling)
        ids, steps = made.token_ids, made.extra_fields
        # On vLLM, verl says "completed" of a reply that was cut too.
        is_cut = made.stop_reason == "length" or (
            len(ids) == prompt.max_tokens and ids[-1] != self._tokenizer.eos_token_id
        )
        if steps.get("min_global_steps") != steps.get("max_global_steps"):
            _rows.warn_once("verl itself went on with an aborted reply, so all of it is stamped with its first step")
        return Generation(
            ids,
            made.log_probs or [],
            "abort" if made.stop_reason in ("abort", "aborted") else "length" if is_cut else "stop",
            version=steps.get("min_global_steps"),
            routed_experts=made.routed_experts,
        )

    def _bounded(self, row: Row) -> dict[str, Any]:
        """The older trainer pads to its two lengths, and does not cut."""
        at = min(response_start(row), self._rollout.prompt_length)
        fields = _shapes.verl(row, at)
        if len(fields["response_ids"]) > self._rollout.response_length:
            _rows.warn_once("a rollout is longer than response_length, and its end is not trained on")
        for name in ("response_ids", "response_mask", "response_logprobs"):
            fields[name] = fields[name][: self._rollout.response_length]
        if "routed_experts" in fields:
            fields["routed_experts"] = fields["routed_experts"][: at + len(fields["response_ids"])]
        return fields
