"""Runs a verifiers environment through interpose: its tasks, agents and rewards, with our interceptors and rows.

verifiers sends each agent's calls to one base URL, with the ID of the agent's trace in X-Session-ID. So each of its
traces is one rollout here, opened when the trace is made, and scored and sealed when its episode is over.
"""

from __future__ import annotations

import asyncio
import os
import uuid
import warnings
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.types import Sampling

from ._client import Server, Session
from ._http import ServerError
from .records import Episode, Summary

__all__ = ["run"]

# Whose fault each of verifiers' errors is. The seal itself finds out whether the model had failed.
_CAUSES = {"HarnessError": "harness", "ProviderError": "harness", "SandboxError": "sandbox"}


async def run(
    server: Server,
    env: Any,
    tasks: Iterable[Any],
    *,
    n: int = 1,
    concurrency: int = 32,
    model: str | None = None,
    sampling: Mapping[str, Any] | None = None,
) -> AsyncGenerator[Episode, None]:
    """Play each task n times in a verifiers `Env`, and yield each trainable agent's rollout, sealed and scored.

    The server needs `session_header="X-Session-ID"`. `model` is one of its named models. Closing the generator
    interrupts the episodes that are under way.
    """
    if n < 1 or concurrency < 1:
        raise ValueError("n and concurrency must be at least 1")
    _check_sessions(server)
    # verifiers reads a key from a variable, and keeps those with API_KEY in their names from its agents.
    key_variable = f"INTERPOSE_{uuid.uuid4().hex.upper()}_API_KEY"
    client = EvalClientConfig(base_url=server.url + "/v1", api_key_var=key_variable)
    context = ModelContext(model=model or "policy", client=client, sampling=Sampling())
    bridge = _Bridge(server, env, context, model, sampling, uuid.uuid4().hex)
    waiting = ((index, task) for index, task in enumerate(tasks) for _ in range(n))

    os.environ[key_variable] = server.session_key or ""
    running: set[asyncio.Task[list[Episode]]] = set()
    try:
        async with env.serving():
            try:
                while running := running | bridge.start(waiting, concurrency - len(running)):
                    done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    for finished in done:
                        for episode in finished.result():
                            yield episode
            finally:
                for unfinished in running:
                    unfinished.cancel()
                await asyncio.gather(*running, return_exceptions=True)
    finally:
        del os.environ[key_variable]


def _check_sessions(server: Server) -> None:
    """Refuse a server at which every call would fail, or no call would find its rollout."""
    try:
        server.session(uuid.uuid4().hex)
    except ServerError as error:
        if error.status != 404:
            raise
        if "had x-session-id:" not in str(error).lower():
            raise ValueError('verifiers needs a server with session_header="X-Session-ID"') from None
    if not server.session_key:
        raise ValueError("set INTERPOSE_SESSION_KEY to that of the server before you connect to it")


@dataclass(frozen=True)
class _Bridge:
    server: Server
    env: Any
    context: Any
    model: str | None
    sampling: Mapping[str, Any] | None
    batch: str

    def start(self, waiting: Iterator[tuple[int, Any]], most: int) -> set[asyncio.Task[list[Episode]]]:
        return {asyncio.ensure_future(self.play(*job)) for _, job in zip(range(most), waiting)}

    async def play(self, index: int, task: Any) -> list[Episode]:
        """Run one episode, with the retries that the environment asks for."""
        opened: list[tuple[Any, Session]] = []
        refusals: list[ServerError] = []

        def open_rollout(trace: Any) -> None:
            # An agent with an endpoint of its own never comes here.
            if trace.agent.config.client.base_url != self.context.client.base_url:
                return
            try:
                opened.append((trace, self.open(index, trace)))
            except ServerError as error:  # verifiers would take it for a fault of this one episode
                refusals.append(error)
                raise

        try:
            (slot,) = self.env.slots(task)
            episode = await self.env.run_slot(slot, self.context, on_trace=open_rollout)
            if refusals:
                raise refusals[0]
        except BaseException:
            for _, session in opened:
                with suppress(ServerError):
                    session.seal(status="interrupted", reason="the verifiers episode was stopped")
            raise
        if not opened and not episode.ok:
            raise RuntimeError(f"verifiers started no agent on task {index}: {episode.last_error}")
        return await asyncio.to_thread(self.finish, index, episode, opened)

    def open(self, index: int, trace: Any) -> Session:
        own_model = trace.agent.config.model
        return self.server.rollout(
            {"id": index, **trace.task.data.model_dump(mode="json")},
            session=trace.id,
            # The agents of an episode have rewards of their own, so each is compared with its like.
            group=f"{self.batch}/{index}/{trace.agent.name}",
            metadata={"session": trace.id, "env": self.env.config.env_id},
            model=self.model if own_model == self.context.model else own_model,
            sampling=self.sampling,
        )

    def finish(self, index: int, episode: Any, opened: list[tuple[Any, Session]]) -> list[Episode]:
        kept = {trace.id for trace in episode.traces}
        results = []
        for trace, session in opened:
            if not trace.agent.trainable:
                session.seal(reason="verifiers does not train this agent")
            elif trace.id not in kept and episode.ok:
                session.seal(status="interrupted", reason="verifiers ran it again")
            else:
                summary = self.seal(episode, trace, session)
                results.append(Episode(**vars(summary), index=index, rows=session.rows()))
        return results

    def seal(self, episode: Any, trace: Any, session: Session) -> Summary:
        """Give a rollout its trace's rewards, or none at all: verifiers itself counts a missing one as 0."""
        if trace.ok and self.env.complete(episode) and None not in trace.rewards.values():
            for name, value in trace.metrics.items():
                if value is not None:
                    session.score(name, value, weight=0)
            for name, reward in trace.rewards.items():
                session.score(name, reward.score, weight=reward.weight)
            return session.seal(status="truncated" if trace.is_truncated else None, reason=trace.stop_condition)

        error = next(reversed(trace.errors or episode.errors), None)
        summary = session.seal(
            cause=_CAUSES.get(error.type, "environment") if error else "environment",
            reason=f"{error.type}: {error.message}"[:1000] if error else "verifiers did not score it",
        )
        if summary.status in ("truncated", "timeout"):
            warnings.warn(
                "a limit of interpose ended a rollout, which verifiers then does not score; use its own limits",
                stacklevel=1,
            )
        return summary
