"""Asynchronous training: rollouts go on while the trainer takes its steps. Give it the URL of a vLLM server."""

import itertools
import sys

import interpose

tasks = itertools.repeat({"prompt": "Create a file named done.", "check": "test -e done"})

with interpose.Server.start(model_url=sys.argv[1], engine="vllm") as server:
    server.set_version(0)
    with interpose.GroupStream(server, tasks, n=2, in_flight=4, max_staleness=1) as groups:
        for step, group in enumerate(itertools.islice(groups, 3), start=1):
            print([episode.reward for episode in group], groups.dropped)  # train here, and load the new weights
            server.set_version(step)
