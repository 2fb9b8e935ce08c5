"""SkyRL: add `trainer.override_entrypoint=interpose.integrations.skyrl`. The settings are `generator.interpose`."""

import asyncio
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Optional

import numpy
import ray
from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_vllm_sampling_params
from skyrl.backends.skyrl_train.inference_servers.utils import resolve_policy_model_name
from skyrl.backends.skyrl_train.utils.sample_support import CompactSampleSupport
from skyrl.train.config import GeneratorConfig, make_config
from skyrl.train.entrypoints.main_base import BasePPOExp
from skyrl.train.generators.base import GeneratorInterface
from skyrl.train.generators.utils import get_rollout_metrics
from skyrl.train.utils import initialize_ray, validate_cfg

from .. import _rows
from .._engine import Engine
from .._generate import Generation, Prompt
from ..records import Row
from ._player import Player, filled, response_start, rewarded

__all__ = ["Config", "Experiment", "Generator", "main"]


@dataclass
class _GeneratorConfig(GeneratorConfig):  # type: ignore[misc]
    step_wise_trajectories: bool = True
    interpose: dict[str, Any] = field(default_factory=dict)


Config = make_config(generator_cls=_GeneratorConfig)


class Generator(GeneratorInterface):  # type: ignore[misc]
    """Runs each prompt, with its `env_extras`, as a task. Each row of a rollout is one of SkyRL's steps."""

    def __init__(self, cfg: Any, tokenizer: Any, inference_engine_client: Any) -> None:
        if not cfg.generator.step_wise_trajectories:
            raise ValueError("a rollout may have several rows: set generator.step_wise_trajectories=true")
        self._cfg, self._tokenizer, self._client = cfg, tokenizer, inference_engine_client
        self._player: Optional[asyncio.Future[Player]] = None
        self._wants_kept_sets = cfg.trainer.algorithm.enable_sample_support_replay

    async def generate(self, input_batch: dict[str, Any]) -> dict[str, Any]:
        self._player = self._player or asyncio.ensure_future(self._open())
        player = await asyncio.shield(self._player)
        params = input_batch["sampling_params"] or get_vllm_sampling_params(self._cfg.generator.sampling_params)
        sampling = {name: params[name] for name in ("temperature", "top_p", "top_k", "min_p", "max_tokens")}
        is_training = getattr(input_batch.get("batch_metadata"), "training_phase", "train") == "train"
        ids, extras = input_batch["trajectory_ids"], input_batch["env_extras"]
        groups = defaultdict(list)
        for place, trajectory in enumerate(ids):
            groups[trajectory.instance_id].append(place)
        rollouts: dict[int, list[Row]] = {}

        async def play(places: list[int]) -> None:
            task = {**(extras[places[0]] if extras else {}), "prompt": input_batch["prompts"][places[0]]}
            group = await player.play(task, len(places), sampling)
            # A rollout without a reward is left out of its group, but SkyRL needs something of each prompt.
            needs_all = not is_training or rewarded(group) < 2
            for place, episode, rows in zip(places, group, filled(group, self._tokenizer.pad_token_id)):
                if needs_all or episode.reward is not None:
                    rollouts[place] = rows

        await asyncio.gather(*map(play, groups.values()))
        steps = [(ids[place], row, row is rows[-1]) for place, rows in sorted(rollouts.items()) for row in rows]
        return self._output(steps, sampling["top_k"])

    def _output(self, steps: list[tuple[Any, Row, bool]], top_k: int) -> dict[str, Any]:
        out: dict[str, Any] = defaultdict(list)
        for trajectory, row, is_last in steps:
            at = response_start(row)
            out["prompt_token_ids"].append(row.token_ids[:at])
            out["response_ids"].append(row.token_ids[at:])
            out["loss_masks"].append(row.loss_mask[at:])
            out["rollout_logprobs"].append(row.logprobs[at:])
            out["rewards"].append(row.reward)
            out["stop_reasons"].append("length" if row.status in ("truncated", "timeout") else "stop")
            out["trajectory_ids"].append(trajectory)
            out["is_last_step"].append(is_last)
        rows = [row for _, row, _ in steps]
        like = next((row for row in rows if row.routed_experts), None)
        if like:
            blank = _rows.experts(like)[:1]
            out["rollout_expert_indices"] = [_rows.experts(row) if 1 in row.loss_mask else blank for row in rows]
        if any(row.kept_sets for row in rows):
            out["rollout_sample_support"] = [_support(row, top_k) for row in rows]
        return {**out, "rollout_metrics": get_rollout_metrics(out["response_ids"], out["rewards"])}

    async def _open(self) -> Player:
        generator, data = self._cfg.generator, self._cfg.data
        engine = Engine(
            self._generate,
            self._tokenizer,
            context_window=generator.max_input_length + generator.sampling_params.max_generate_length,
            chat_template_kwargs=generator.chat_template_kwargs,
        )
        return await Player.open(engine.url, generator.interpose, [*data.train_data, *data.val_data])

    async def _generate(self, prompt: Prompt) -> Generation:
        version = self._client.weight_version
        request = {
            "prompt_token_ids": [prompt.token_ids],
            "sampling_params": {**prompt.sampling, "max_tokens": prompt.max_tokens, "logprobs": 0},
            "session_ids": [prompt.rollout_id],
            "return_sample_support": self._wants_kept_sets and prompt.sampling.get("top_k", 0) > 1,
            "cache_salt": str(version) if self._cfg.generator.use_cache_salt else None,
        }
        made = await self._client.generate(request, model=resolve_policy_model_name(self._cfg))
        [experts], [support] = (
            made.get(name) or [None] for name in ("rollout_expert_indices", "rollout_sample_support")
        )
        kept_sets = None if support is None else numpy.split(support.token_ids, support.row_lengths.cumsum())[:-1]
        logprobs = made["response_logprobs"][0] or []
        return Generation(made["response_ids"][0], logprobs, made["stop_reasons"][0], version, experts, kept_sets)


def _support(row: Row, top_k: int) -> Any:
    at = response_start(row)
    sets = row.kept_sets[at:] if 1 in row.loss_mask else [[] for _ in row.token_ids[at:]]
    ids = numpy.fromiter(chain.from_iterable(sets), numpy.int32)
    return CompactSampleSupport.from_token_ids(ids, [len(each) for each in sets], top_k=top_k)


class Experiment(BasePPOExp):  # type: ignore[misc]
    """SkyRL's experiment, with interpose as its generator."""

    def get_generator(self, cfg: Any, tokenizer: Any, inference_engine_client: Any) -> Generator:
        return Generator(cfg, tokenizer, inference_engine_client)


def _run(cfg: Any) -> None:
    Experiment(cfg).run()


def main() -> None:
    """Train, with the command line as SkyRL reads it."""
    cfg = Config.from_cli_overrides([arg for arg in sys.argv[1:] if not arg.startswith("trainer.override_entrypoint=")])
    validate_cfg(cfg)
    initialize_ray(cfg)
    ray.get(ray.remote(num_cpus=1)(_run).remote(cfg))
