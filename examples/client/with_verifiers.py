"""Plays verifiers' Hangman through interpose. Usage: with_verifiers.py ENGINE_URL MODEL"""

import asyncio
import sys
from itertools import islice

import interpose
import interpose.verifiers
from verifiers.v1.utils.loaders import load_environment, resolve_env_config


@interpose.on_response
def no_giving_up(response):
    if "[GIVEUP]" in response.text:
        return interpose.Terminate("gave up", reward=-1)


async def main():
    player = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
    env = load_environment(resolve_env_config({"taskset": {"id": "textarena", "game": "Hangman-v0"}, "player": player}))
    settings = {"model_url": sys.argv[1], "model": sys.argv[2], "engine": "vllm", "session_header": "X-Session-ID"}
    with interpose.Server.start(interceptors=[no_giving_up], **settings) as server:
        async for episode in interpose.verifiers.run(server, env, islice(env.taskset, 1), n=2):
            print(episode.index, episode.reward, [sum(row.loss_mask) for row in episode.rows])


asyncio.run(main())
