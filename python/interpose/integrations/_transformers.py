"""Sampling with a transformers model itself, for a trainer that has no engine."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial
from itertools import compress
from typing import Any

import torch

from .._generate import Generation, Prompt

# The values that turn each setting off. A top_k of 1 is greedy sampling.
_TAKEN = {
    "top_p": [1],
    "top_k": [-1, 0, 1],
    "min_p": [0],
    "repetition_penalty": [1],
    "frequency_penalty": [0],
    "presence_penalty": [0],
}


def generate(model: Any, end_tokens: Collection[int], prompts: list[Prompt]) -> list[Generation]:
    """Sample a batch. The rollouts of a group often have one prompt, so each different prompt is read only once."""
    tensor = partial(torch.tensor, device=model.device)
    different = {ids: place for place, ids in enumerate(dict.fromkeys(tuple(p.token_ids) for p in prompts))}
    width = max(map(len, different))
    ids = tensor([[0] * (width - len(each)) + list(each) for each in different])
    seen = tensor([[0] * (width - len(each)) + [1] * len(each) for each in different])
    temperatures = tensor([[_temperature(p)] for p in prompts])

    sampled: list[list[int]] = [[] for _ in prompts]
    logprobs: list[list[float]] = [[] for _ in prompts]
    live = list(range(len(prompts)))
    places = tensor([different[tuple(p.token_ids)] for p in prompts])  # of the live prompts in the batch
    cache = None
    with torch.no_grad():
        while live:
            positions = (seen.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            out = model(ids, attention_mask=seen, position_ids=positions, cache=cache, use_cache=True, logits_to_keep=1)
            distribution = (out.logits[places, -1].float() / temperatures[live]).log_softmax(-1)
            ids = torch.multinomial(distribution.exp(), 1)
            for i, token, logprob in zip(live, ids[:, 0].tolist(), distribution.gather(1, ids)[:, 0].tolist()):
                sampled[i].append(token)
                logprobs[i].append(logprob)

            goes_on = [sampled[i][-1] not in end_tokens and len(sampled[i]) < prompts[i].max_tokens for i in live]
            live, kept = list(compress(live, goes_on)), places[tensor(goes_on)]
            cache = out.cache
            cache.batch_select_indices(kept)
            ids, seen = ids[tensor(goes_on)], torch.nn.functional.pad(seen[kept], (0, 1), value=1)
            places = torch.arange(len(live), device=model.device)
    return [Generation(s, p, "stop" if s[-1] in end_tokens else "length") for s, p in zip(sampled, logprobs)]


def check(sampling: Mapping[str, Any]) -> None:
    """Refuse the settings that `generate` would pass over."""
    for name, values in _TAKEN.items():
        if sampling.get(name) not in (None, *values):
            raise ValueError(f"without vLLM, interpose samples with a temperature alone: unset {name}")


def _temperature(prompt: Prompt) -> float:
    greedy = 1e-5
    return greedy if prompt.sampling.get("top_k") == 1 else max(prompt.sampling.get("temperature", 1), greedy)
