"""Behind each router, capture and splicing either work, or the start fails with the cure."""

from __future__ import annotations

import subprocess
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import pytest
from agent import INTERPOSE, Rollout
from engines import serving_router
from reference import Reference
from standin import FAMILIES, Engine
from test_real import DRIFTS, check_logprobs


@pytest.mark.parametrize(
    ("router", "engine", "flags", "works"),
    [
        pytest.param("sglang_router", "sglang", [], False, marks=pytest.mark.sglang),
        pytest.param("smg", "sglang", [], True, marks=pytest.mark.sglang),
        pytest.param("smg", "sglang", ["--splice"], False, marks=pytest.mark.sglang),
        pytest.param("vllm_router", "vllm", ["--splice"], True, marks=pytest.mark.vllm),
    ],
)
def test_a_router_works_or_the_start_names_its_workers(
    router: str,
    engine: str,
    flags: list[str],
    works: bool,
    request: pytest.FixtureRequest,
    rollout: Callable[..., Rollout],
    reference: Reference,
    tmp_path: Path,
) -> None:
    worker = request.getfixturevalue(engine)
    with serving_router(router, "round_robin", [worker]) as url:
        flags = ["--model-url", url, "--model", "smol", "--engine", "auto", *flags]
        if not works:
            command = [INTERPOSE, "serve", "--listen", "127.0.0.1:0", "--exit-with-stdin", *flags]
            done = subprocess.run(command, input="", capture_output=True, text=True, cwd=tmp_path, check=False)
            assert done.returncode and f"--model-url {worker}" in done.stderr, done.stderr
            return
        agent = rollout(*flags)
        for text in ["Say only: hi.", "Say only: bye."]:
            agent.say(text, **DRIFTS)
    _, rows = agent.seal()
    assert len(rows) == (1 if "--splice" in flags else 2)
    check_logprobs(rows, reference)


@pytest.mark.sglang
@pytest.mark.parametrize(("router", "way"), [("vllm_router", "consistent_hash"), ("smg", "manual")])
def test_a_rollout_stays_on_one_worker(router: str, way: str, rollout: Callable[..., Rollout]) -> None:
    with ExitStack() as stack:
        kind = "vllm" if router == "vllm_router" else "sglang"
        workers = [stack.enter_context(Engine(kind, FAMILIES[0], ["Yes."] * 100)) for _ in range(2)]
        for worker in workers:
            threading.Thread(target=worker.serve_forever, args=[0.01]).start()
            stack.callback(worker.shutdown)
        url = stack.enter_context(serving_router(router, way, [worker.url for worker in workers]))
        first = rollout("--model-url", url, "--model", "smol", "--engine", kind)
        for _ in range(20):
            agent, before = Rollout(first.server, first.db), [len(worker.log) for worker in workers]
            for _ in range(4):
                agent.say("Again.")
            assert sorted(len(worker.log) - was for worker, was in zip(workers, before)) == [0, 4]
        assert all(worker.log for worker in workers)
