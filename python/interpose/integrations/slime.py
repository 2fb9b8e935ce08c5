"""slime: `generate` and `advantages`, which one file of `--custom-config-path` names together."""

from __future__ import annotations

import asyncio
import functools
import re
import statistics
from collections import defaultdict
from dataclasses import replace
from typing import Any

from slime.rollout.sglang_rollout import GenerateState
from slime.utils.http_utils import post
from slime.utils.types import Sample

from .. import _rows, _shapes
from .._engine import Engine
from .._generate import Generation, Prompt
from ..records import Episode, Row
from ._groups import Groups
from ._player import Player, filled, response_start

__all__ = ["advantages", "generate"]

_players: list[asyncio.Future[Player]] = []  # at most one
_groups: Groups[tuple[Episode, list[Row]]] = Groups()


async def generate(args: Any, sample: Any, sampling_params: dict[str, Any], evaluation: bool = False) -> list[Any]:
    """Run a sample as a task, and return a sample for each row. The settings are `args.interpose`."""
    _check(args)
    state = GenerateState(args)
    key, size = (object(), 1) if evaluation else (sample.group_index, args.n_samples_per_prompt)
    playing = asyncio.ensure_future(_groups.member(key, size, functools.partial(_play, args, sample, sampling_params)))
    try:
        while not playing.done() and not state.aborted:  # slime has only this flag to say that it has enough
            await asyncio.wait([playing], timeout=0.1)
    finally:
        unfinished = playing.cancel()
    if state.aborted:
        _groups.forget()
    if unfinished:
        return [replace(sample, status=Sample.Status.ABORTED)]

    episode, rows = playing.result()
    if evaluation:  # which counts each sample as a rollout
        rows = rows[-1:]
    return [_sample(args, sample, episode, row) for row in rows]


def _check(args: Any) -> None:
    if not args.custom_reward_post_process_path:
        raise ValueError(
            f"slime's own advantages would be wrong: set custom_reward_post_process_path to {__name__}.advantages"
        )
    for name in ("apply_chat_template", "partial_rollout", "group_rm", "reward_key"):
        if getattr(args, name, None):
            raise ValueError(
                f"interpose renders, runs and scores each rollout itself: leave out --{name.replace('_', '-')}"
            )


async def _play(args: Any, sample: Any, params: dict[str, Any], n: int) -> list[tuple[Episode, list[Row]]]:
    if not _players:
        _players.append(asyncio.ensure_future(_open(args)))
    player = await asyncio.shield(_players[0])
    sampling = {name: params[name] for name in ("temperature", "top_p", "top_k")}
    task = {**sample.metadata, "prompt": sample.prompt, "label": sample.label}
    group = await player.play(task, n, {**sampling, "max_tokens": params["max_new_tokens"]})
    return list(zip(group, filled(group, GenerateState(args).tokenizer.pad_token_id)))


async def _open(args: Any) -> Player:
    engine = Engine(
        functools.partial(_generate, args),
        GenerateState(args).tokenizer,
        context_window=args.rollout_max_context_len,
        chat_template_kwargs=args.apply_chat_template_kwargs,
    )
    return await Player.open(engine.url, getattr(args, "interpose", {}), _data_files(args))


def _data_files(args: Any) -> list[str]:
    """Return the files for training and for evaluation. slime may name a slice of one, as in `rows.jsonl@[:100]`."""
    named = [args.prompt_data, *(dataset.path for dataset in getattr(args, "eval_datasets", None) or ())]
    return [re.sub(r"@\[-?\d*:-?\d*\]$", "", path) for path in named if path]


async def _generate(args: Any, prompt: Prompt) -> Generation:
    state = GenerateState(args)
    if state.aborted:  # The rollout is about to be cancelled, and slime waits for its engines to be idle.
        return Generation([], [], "abort")
    sampling = {**state.sampling_params, **prompt.sampling, "max_new_tokens": prompt.max_tokens}
    if "seed" in sampling:
        sampling["sampling_seed"] = sampling.pop("seed")
    request = {"input_ids": prompt.token_ids, "sampling_params": sampling, "return_logprob": True}
    request["return_routed_experts"] = args.use_rollout_routing_replay
    url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
    meta = (await post(url, request, headers={"X-SMG-Routing-Key": prompt.rollout_id}))["meta_info"]

    scored = meta.get("output_token_logprobs", [])
    ids, logprobs = [entry[1] for entry in scored], [entry[0] for entry in scored]
    read = Sample(tokens=list(prompt.token_ids))  # slime's own reading of its engine's fields
    read.append_response_tokens(args, tokens=ids, log_probs=logprobs, meta_info=meta)
    kept_sets = None
    if read.rollout_top_p_token_ids is not None:
        offsets = read.rollout_top_p_token_offsets
        kept_sets = [read.rollout_top_p_token_ids[start:end] for start, end in zip(offsets, offsets[1:])]
    finish = meta["finish_reason"]["type"]
    return Generation(ids, logprobs, finish, meta.get("weight_version"), read.rollout_routed_experts, kept_sets)


def _sample(args: Any, sample: Any, episode: Episode, row: Row) -> Any:
    at = response_start(row)
    fields = _shapes.slime(row, at, sample)
    fields["response"] = GenerateState(args).tokenizer.decode(row.token_ids[at:])
    fields["remove_sample"] = episode.reward is None
    if args.rollout_top_p != 1 and 1 not in row.loss_mask:
        fields.update(rollout_top_p_token_ids=[], rollout_top_p_token_offsets=[0] * (fields["response_length"] + 1))
    if episode.status == "interrupted":
        _rows.warn_once("a rollout was interrupted, and is not trained on")
        fields["status"] = Sample.Status.FAILED
    return replace(sample, **fields)


def advantages(args: Any, samples: list[Any]) -> tuple[list[float], list[float]]:
    """Return each sample's reward, and that normalised as slime does it, but always within the sample's own group.

    A rollout counts once, however many rows it has. One that is removed does not count, and gets 0.
    """
    rewards = [sample.reward for sample in samples]
    estimator = args.advantage_estimator
    if estimator not in ("grpo", "gspo", "cispo", "reinforce_plus_plus_baseline") or not args.rewards_normalization:
        return rewards, rewards
    groups: dict[int, dict[int, float]] = defaultdict(dict)
    for sample in samples:
        if not sample.remove_sample:
            groups[sample.group_index][sample.index] = sample.reward

    def normalised(sample: Any) -> float:
        group = list(groups[sample.group_index].values())
        if sample.remove_sample or len(group) < 2:
            return 0.0
        scales = args.grpo_std_normalization and estimator != "reinforce_plus_plus_baseline"
        return float(sample.reward - statistics.fmean(group)) / (statistics.stdev(group) + 1e-6 if scales else 1)

    return rewards, [normalised(sample) for sample in samples]
