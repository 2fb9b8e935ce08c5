"""Real engines and routers, each on a free port."""

from __future__ import annotations

import os
import socket
import time
import urllib.request
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from agent import MODEL, TEMPLATES, TOOLS, running

# SmolLM2's own template has no tools. Qwen's has, and the same special tokens.
TEMPLATE = TEMPLATES / "qwen2_5.jinja"
VLLM_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


def free_port() -> int:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return int(free.getsockname()[1])


@contextmanager
def serving(*args: Any, ready: str = "/health", **env: str) -> Iterator[str]:
    port = free_port()
    with running(*args, "--host", "127.0.0.1", "--port", port, env={**os.environ, **env}) as process:
        while True:
            assert process.poll() is None, "the engine did not start"
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}{ready}", timeout=60).close()
                break
            except OSError:
                time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"


def serving_llamacpp(flags: str, *more: Any) -> AbstractContextManager[str]:
    flags += " --offline --no-webui --jinja --threads 1 --parallel 1 --fit off --no-warmup"
    return serving(TOOLS / "llama.cpp/env/bin/llama-server", "-m", MODEL / "model.gguf", *flags.split(), *more)


def drifting_template(folder: Path) -> Path:
    """On request, the generation prompt has something that past turns lack, as Qwen3's has without thinking."""
    template = folder / "template.jinja"
    template.write_text(TEMPLATE.read_text() + "{%- if drift and add_generation_prompt %}{{- '\\n' }}{%- endif %}")
    return template


def serving_vllm(folder: Path, *more: str, renders: bool = True) -> AbstractContextManager[str]:
    flags = """--served-model-name smol --dtype float32 --max-model-len 2048 --enforce-eager
        --enable-auto-tool-choice --tool-call-parser hermes"""
    if renders:
        flags += " --enable-scale-out"
    command = [TOOLS / "vllm/bin/vllm", "serve", MODEL, "--chat-template", drifting_template(folder)]
    return serving(*command, *flags.split(), *more, VLLM_SERVER_DEV_MODE="1", **VLLM_ENV)


def serving_sglang(folder: Path) -> AbstractContextManager[str]:
    flags = """--served-model-name smol --device cpu --dtype float32 --attention-backend torch_native
        --sampling-backend pytorch --grammar-backend none --disable-overlap-schedule --context-length 2048
        --max-total-tokens 8192 --tool-call-parser qwen --reasoning-parser qwen3 --skip-server-warmup"""
    command = [TOOLS / "sglang/bin/python", "-m", "sglang.launch_server", "--model-path", MODEL]
    env = {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    stubs = str(Path(__file__).parents[1] / "sglang/stubs")
    template = drifting_template(folder)
    return serving(*command, "--chat-template", template, *flags.split(), ready="/model_info", PYTHONPATH=stubs, **env)


def serving_router(name: str, policy: str, workers: list[str]) -> AbstractContextManager[str]:
    """Start vllm_router, sglang_router or smg."""
    command = [TOOLS / name / "bin/python", "-m", f"{name}.launch_router", "--policy", policy]
    metrics = ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    if name == "smg":
        command.append("--disable-tokenizer-autoload")
    return serving(*command, *metrics, "--log-level", "error", "--worker-urls", *workers, ready="/readiness")
