"""What an `Engine` hands to a trainer's function, what it takes back, and the three ways to call that function."""

from __future__ import annotations

import asyncio
import inspect
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Prompt:
    """The ids to sample from, and at most how many tokens to add."""

    token_ids: list[int]
    max_tokens: int
    sampling: dict[str, Any] = field(default_factory=dict)
    """Those of temperature, top_p, top_k, min_p, seed and the penalties that the request sets."""
    rollout_id: str = ""
    """Keep a rollout on one replica by this, since its cache holds the conversation."""


@dataclass(frozen=True)
class Generation:
    """The sampled ids, with the end token if there is one, and the logprob of each."""

    token_ids: Sequence[int]
    logprobs: Sequence[float]
    finish_reason: Literal["stop", "length", "abort"] = "stop"
    """After "abort", the function is called again to go on from these tokens."""
    version: str | int | None = None
    """That of the weights which sampled them."""
    routed_experts: Any = None
    """An array of [positions, layers, top_k], for the prompt and all sampled tokens but the last."""
    kept_sets: Sequence[Sequence[int]] | None = None
    """For each token, the ids that top-p or top-k left to choose from."""


Generate = Callable[[Prompt], Generation]

# Agents that are answered together come back nearly together. So a batch waits for one more prompt, in seconds:
_LINGER = 0.1
_LONGEST_WAIT = 1.0


def one_by_one(generate: Callable[[Prompt], Any]) -> Generate:
    """Return `generate` as a plain function. One that is `async` will run on the loop that is running now."""
    if not inspect.iscoroutinefunction(generate):
        return generate
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise TypeError("an Engine of an async function must be made on the event loop that is to run it") from None
    return lambda prompt: asyncio.run_coroutine_threadsafe(generate(prompt), loop).result()


class Batches:
    """Gathers the prompts of many threads, and gives them to `generate` together, one batch at a time."""

    def __init__(self, generate: Callable[[list[Prompt]], Sequence[Generation]]) -> None:
        if inspect.iscoroutinefunction(generate):
            raise TypeError("a batched Engine takes a plain function; an async one gets its prompts one by one")
        self._generate = generate
        self._waiting: queue.SimpleQueue[tuple[Prompt, Future[Generation]]] = queue.SimpleQueue()
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="interpose-batches")

    def __call__(self, prompt: Prompt) -> Generation:
        answer: Future[Generation] = Future()
        self._waiting.put((prompt, answer))
        self._thread.submit(self._run_batch)
        return answer.result()

    def _run_batch(self) -> None:
        if self._waiting.empty():  # An earlier batch took the prompt.
            return
        batch = []
        deadline = time.monotonic() + _LONGEST_WAIT
        with suppress(queue.Empty):
            while True:
                batch.append(self._waiting.get(block=time.monotonic() < deadline, timeout=_LINGER))
        try:
            generations = self._generate([prompt for prompt, _ in batch])
            if len(generations) != len(batch):
                raise ValueError(f"generate returned {len(generations)} generations for {len(batch)} prompts")
        except Exception as error:
            for _, answer in batch:
                answer.set_exception(error)
            return
        for (_, answer), generation in zip(batch, generations):
            answer.set_result(generation)
