"""TRL's `GRPOTrainer`: pass `rollout_func=Rollouts(…)` and `reward_funcs=reward`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import Any

from .. import _rows, trainers
from .._engine import Engine
from .._generate import Generation, Prompt
from .._tasks import CHOOSING, SHAPING, Tasks, apart
from ..records import Episode
from ._player import Player, checked
from ._trl_prompts import prompt_of, task_of

__all__ = ["Rollouts", "dataset", "reward"]


def dataset(tasks: Tasks, **options: Any) -> Any:
    """Return a `train_dataset` of these tasks. TRL hands on only the prompts, so each prompt carries its whole task.

    `tasks` is what `Server.run` takes, and the options are those that shape its rows and choose among them.
    """
    import datasets

    if options.keys() - {*SHAPING, *CHOOSING}:
        raise TypeError(f"dataset takes {', '.join(SHAPING)}; and for a file, {', '.join(CHOOSING)}")
    objects, of_run = apart(tasks, options)
    return datasets.Dataset.from_dict({"prompt": [prompt_of(task, of_run) for task in objects]})


def reward(reward: list[float | None], **_: Any) -> list[float | None]:
    """Give TRL the rewards that interpose recorded. It leaves a rollout with None out of the baseline."""
    return reward


class Rollouts:
    """A `rollout_func`. It samples from the trainer's vLLM, as a server or colocated, or else from the model itself."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self._player: Player | None = None
        self._opened = ExitStack()

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        episodes = self.play(prompts, trainer)
        pad_token_id = getattr(trainer.processing_class, "tokenizer", trainer.processing_class).pad_token_id
        batch = trainers.trl([episode.rows for episode in episodes], pad_token_id=pad_token_id)
        # A rollout in which nothing trains still counts toward its group's baseline.
        return {**batch, "reward": [e.reward for e in episodes], "rollout_id": [e.id for e in episodes]}

    def play(self, prompts: Sequence[Any], trainer: Any) -> list[Episode]:
        """Return a finished rollout for each prompt, in order. Equal prompts that stand together are a group."""
        sampling = self._sampling(trainer.args)
        if not self._player:
            self._player = Player(self._model_url(trainer), self._settings)
            self._opened.enter_context(self._player.server)
        self._player.server.set_version(trainer.state.global_step)
        if trainer.model.training and len(prompts) % trainer.args.num_generations:
            _rows.warn_once("a group is split between processes, so a @group_reward sees each part alone")

        with ExitStack() as running:
            running.callback(trainer.model.train, trainer.model.training)
            trainer.model.eval()
            runs = []
            for prompt, copies in groupby(prompts, json.dumps):
                task, options = task_of(json.loads(prompt))
                runs.append(self._player.start(task, len(list(copies)), sampling, options))
                running.callback(runs[-1].cancel)  # for when the trainer is interrupted
            return [episode for run in runs for episode in checked(list(run))]

    def _sampling(self, args: Any) -> dict[str, Any]:
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        sampling = {name: getattr(args, name) for name in names} | {"max_tokens": args.max_completion_length}
        if not args.use_vllm:
            from . import _transformers

            _transformers.check({**sampling, **self._settings.get("sampling", {})})
        if args.top_p < 1 or args.top_k or args.min_p:
            _rows.warn_once("TRL takes no kept sets from a rollout_func: sample without top_p and top_k")
        return sampling

    def _model_url(self, trainer: Any) -> str:
        args = trainer.args
        if args.use_vllm and args.vllm_mode == "server":
            return str(args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}")
        window = trainer.model.config.get_text_config().max_position_embeddings
        if args.use_vllm:
            if args.vllm_tensor_parallel_size > 1:
                raise ValueError('colocated vLLM ranks cannot keep in step on agents\' turns: use vllm_mode="server"')
            generate, window = partial(_colocated, trainer), args.vllm_max_model_length or window
        else:
            if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
                raise ValueError("interpose cannot sample from a sharded model: set use_vllm=True")
            from . import _transformers

            generate = partial(_transformers.generate, trainer.model, trainer.eos_token_ids)
        options = args.chat_template_kwargs
        engine = Engine(
            generate, trainer.processing_class, context_window=window, batched=True, chat_template_kwargs=options
        )
        return self._opened.enter_context(engine).url

    def close(self) -> None:
        """Stop the server. It also stops when the process ends."""
        self._opened.close()
        self._player = None


def _colocated(trainer: Any, prompts: list[Prompt]) -> list[Generation]:
    """Sample through TRL, which wakes its vLLM and applies the trainer's settings."""
    import torch

    with torch.accelerator.device_index(trainer.accelerator.device.index):  # Each thread has a device of its own.
        _, all_ids, all_logprobs, *_ = trainer.vllm_generation.generate([p.token_ids for p in prompts], None, 1)
    generations = []
    for prompt, ids, logprobs in zip(prompts, all_ids, all_logprobs):
        ids = ids[: prompt.max_tokens]
        of_sampled = [candidates[0] for candidates in logprobs[: len(ids)]]
        generations.append(Generation(ids, of_sampled, "stop" if ids[-1] in trainer.eos_token_ids else "length"))
    return generations
