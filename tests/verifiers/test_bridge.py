"""verifiers' TextArena task set and its environments, played by its own null harness."""

import asyncio
import runpy
import sys
from itertools import islice
from pathlib import Path

import interpose.verifiers
import pytest
from interpose import Server, ServerError
from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

AGENT = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
HANGMAN = {"id": "textarena", "game": "Hangman-v0"}


def hangman(**player):
    return load_environment(resolve_env_config({"taskset": HANGMAN, "player": {**AGENT, **player}}))


def start(engine, **more):
    return Server.start(model_url=engine.url, model="m", engine="vllm", session_header="X-Session-ID", **more)


def through(server, env, tasks, **options):
    async def collect():
        return [episode async for episode in interpose.verifiers.run(server, env, tasks, **options)]

    return sorted(asyncio.run(collect()), key=lambda episode: episode.index)


def guesser(request):
    """Wins at "ox". At any other word it repeats itself, and the game pays for the letters that it has."""
    return "[O]" if len(request["messages"]) == 2 else "[X]" if "C02" not in str(request) else "[T]"


def test_rewards_are_those_of_verifiers_alone(engine):
    engine.policy, env = guesser, hangman()
    tasks = list(islice(env.taskset, 3))

    async def alone():
        context = ModelContext(model="m", client=EvalClientConfig(base_url=engine.url + "/v1", api_key_var="NONE"))
        async with env.serving():
            return await asyncio.gather(*(env.run_episode(task, context) for task in tasks))

    own = [episode.traces[0] for episode in asyncio.run(alone())]
    assert [trace.errors for trace in own] == [[]] * 3
    assert len({trace.reward for trace in own}) == 3
    with start(engine) as server:
        episodes = through(server, env, tasks, concurrency=2)
    assert [(e.reward, e.turns, e.status) for e in episodes] == [(t.reward, t.num_turns, "completed") for t in own]
    for episode, trace in zip(episodes, own):
        (row,) = episode.rows
        trained = bytes(token for token, mask in zip(row.token_ids, row.loss_mask) if mask).decode()
        assert trained == "".join(message.content + "\0" for message in trace.assistant_messages)
        assert (row.scores, episode.task["name"]) == ({"game_reward": trace.reward}, trace.task.data.name)


def test_the_example_ends_a_game_with_its_interceptor(engine, monkeypatch, capsys):
    engine.policy = lambda _: "[GIVEUP]"
    monkeypatch.setattr(sys, "argv", ["", engine.url, "m"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/client/with_verifiers.py"))
    assert capsys.readouterr().out == "0 -1 [9]\n" * 2


def test_a_fault_gives_no_reward_where_verifiers_says_0(engine):
    engine.policy, env = lambda _: None, hangman()
    with start(engine) as server:
        (episode,) = through(server, env, islice(env.taskset, 1))
    assert (episode.status, episode.cause, episode.reward) == ("failed", "model", None)


def test_a_simulated_user_has_a_model_of_its_own_and_no_rows(engine):
    def policy(request):
        if request["model"] == "m":
            return "At your service."
        return "Play with me." if len(request["messages"]) == 2 else "###DONE###"

    engine.policy = policy
    config = {"id": "user-sim", "taskset": HANGMAN, "assistant": AGENT, "user": {**AGENT, "model": "customer"}}
    env = load_environment(resolve_env_config(config))
    with start(engine, models={"customer": {"url": engine.url, "trainable": False}}) as server:
        (assistant,) = through(server, env, islice(env.taskset, 1))
        (user,) = (summary for summary in server.summaries() if summary.id != assistant.id)
        assert (user.model, user.turns, user.status, server.rows(user.id)) == ("customer", 2, "completed", [])
    assert (assistant.scores, len(assistant.rows)) == ({"user_turns": 2}, 1)


def test_a_server_that_cannot_serve_is_refused(engine):
    env = hangman()
    with Server.start(model_url=engine.url) as server, pytest.raises(ValueError, match="session_header"):
        through(server, env, islice(env.taskset, 1))
    with start(engine) as server, pytest.raises(ServerError, match='no model "big"'):
        through(server, env, islice(env.taskset, 1), model="big")
