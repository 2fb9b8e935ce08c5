from __future__ import annotations

import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
from agent import INTERPOSE, MODEL, POLICY, Rollout, running
from engines import TEMPLATE, serving_llamacpp, serving_sglang, serving_vllm
from reference import Reference


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "vllm: needs a real vLLM; run by tests/vllm")
    config.addinivalue_line("markers", "sglang: needs a real SGLang, or the routers; run by tests/sglang")


@pytest.fixture
def policy(tmp_path: Path) -> Path:
    (tmp_path / "policy.py").write_text(POLICY)
    return tmp_path / "policy.py"


@pytest.fixture
def rollout(tmp_path: Path, policy: Path) -> Iterator[Callable[..., Rollout]]:
    """Start a server with these flags, and open a rollout on it."""
    with ExitStack() as stack:

        def start(*flags: str) -> Rollout:
            db = tmp_path / "trace.db"
            args = ["serve", "--listen", "127.0.0.1:0", "--db", db, "--interceptor", policy, *flags]
            server = stack.enter_context(running(INTERPOSE, *args, stdout=subprocess.PIPE))
            assert server.stdout
            return Rollout(json.loads(server.stdout.readline()), db)

        yield start


@pytest.fixture(scope="module")
def llamacpp() -> Iterator[str]:
    flags = "--ctx-size 2048 -ctk f32 -ctv f32 --flash-attn off"
    with serving_llamacpp(flags, "--chat-template-file", TEMPLATE) as url:
        yield url


@pytest.fixture(scope="session")
def vllm(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    with serving_vllm(tmp_path_factory.mktemp("vllm")) as url:
        yield url


@pytest.fixture(scope="session")
def sglang(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    with serving_sglang(tmp_path_factory.mktemp("sglang")) as url:
        yield url


@pytest.fixture(scope="session")
def reference() -> Reference:
    return Reference(MODEL)
