"""A real model on a real engine. Exported logprobs are recomputed from the exported ids."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from conftest import INTERPOSE, MODEL, SYNTHETIC, TEMPLATES, TOOLS, Rollout, export, running, sampled_spans
from reference import Reference
from tokenizers import Tokenizer

# SmolLM2's own template has no tools. Qwen's has, and the same special tokens.
TEMPLATE = TEMPLATES / "qwen2_5.jinja"
# float32 sums in another order differ by far less; another context, by far more.
TOLERANCE = 0.01


@contextmanager
def serving(*args: Any, **env: str) -> Iterator[str]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with running(*args, "--host", "127.0.0.1", "--port", port, env={**os.environ, **env}) as process:
        while True:
            assert process.poll() is None, "the engine did not start"
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=60).close()
                break
            except OSError:
                time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"


def serving_llamacpp(flags: str, *more: Any) -> AbstractContextManager[str]:
    flags += " --offline --no-webui --jinja --threads 1 --parallel 1 --fit off --no-warmup"
    return serving(TOOLS / "llama.cpp/env/bin/llama-server", "-m", MODEL / "model.gguf", *flags.split(), *more)


@pytest.fixture(scope="module")
def llamacpp() -> Iterator[str]:
    with serving_llamacpp(
        "--ctx-size 2048 -ctk f32 -ctv f32 --flash-attn off", "--chat-template-file", TEMPLATE
    ) as url:
        yield url


@pytest.fixture(scope="module")
def vllm(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    # On request, the generation prompt has something that past turns lack, as Qwen3's has without thinking.
    template = tmp_path_factory.mktemp("vllm") / "template.jinja"
    template.write_text(TEMPLATE.read_text() + "{%- if drift and add_generation_prompt %}{{- '\\n' }}{%- endif %}")
    flags = """--served-model-name smol --dtype float32 --max-model-len 2048 --enforce-eager
        --enable-scale-out --enable-auto-tool-choice --tool-call-parser hermes"""
    env = {
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    with serving(TOOLS / "vllm/bin/vllm", "serve", MODEL, "--chat-template", template, *flags.split(), **env) as url:
        yield url


@pytest.fixture(scope="module")
def reference() -> Reference:
    return Reference(MODEL)


def teach(agent: Rollout) -> None:
    """A model this small calls a tool only by copying examples."""
    for site in "abc":
        function = {"name": "bash", "arguments": json.dumps({"command": f"curl {site}.org"})}
        agent.history += [
            {"role": "user", "content": f"Run curl {site}.org"},
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": site, "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": site, "content": site.upper()},
            {"role": "assistant", "content": "Done."},
        ]


def check_logprobs(rows: list[Any], reference: Reference) -> None:
    for row in rows:
        positions = np.flatnonzero(row["loss_mask"]).tolist()
        error = abs(reference.logprobs(row["token_ids"], positions) - np.array(row["logprobs"])[positions]).max()
        print(f"{len(positions)} logprobs among {len(row['token_ids'])} ids differ by at most {error:.1e}")
        assert error < TOLERANCE


def text_of(ids: list[int]) -> str:
    return str(Tokenizer.from_file(str(MODEL / "tokenizer.json")).decode(ids, skip_special_tokens=False))


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("llamacpp", []),
        pytest.param("vllm", [], marks=pytest.mark.vllm),
        pytest.param("vllm", ["--model-stream"], marks=pytest.mark.vllm),
    ],
)
def test_logprobs_recompute_after_a_synthetic_result(
    engine: str, flags: list[str], request: pytest.FixtureRequest, rollout: Callable[..., Rollout], reference: Reference
) -> None:
    agent = rollout("--model-url", request.getfixturevalue(engine), "--engine", "auto", *flags)
    teach(agent)
    agent.say("Run curl d.org", temperature=0, max_tokens=40)
    trace, [row] = agent.seal()

    assert trace["tool_calls"][0]["outcome"] == "answered"
    (_, end), (start, _), *_ = sampled_spans(row)
    assert SYNTHETIC in text_of(row["token_ids"][end:start])
    check_logprobs([row], reference)

    # The check can fail: one other id in the synthetic result is enough.
    row["token_ids"][start - 12] += 1
    with pytest.raises(AssertionError):
        check_logprobs([row], reference)


@pytest.mark.vllm
@pytest.mark.parametrize("flags", [["--splice"], []])
def test_splice_keeps_one_row_where_capture_splits(
    flags: list[str], vllm: str, rollout: Callable[..., Rollout], reference: Reference
) -> None:
    agent = rollout("--model-url", vllm, "--engine", "vllm", *flags)
    # The bias on the end token makes every turn end by itself, after four others.
    settings = {"temperature": 0, "min_tokens": 4, "logit_bias": {2: 100}, "chat_template_kwargs": {"drift": True}}
    for text in ["Say hi.", "Count to three.", "Say bye."]:
        content = agent.say(text, tools=[], **settings)["content"]
        assert content and "<|im_end|>" not in content
    assert not agent.say("Say nothing.", tools=[], **{**settings, "min_tokens": 0})["content"]
    trace, rows = agent.seal()

    assert [call["usage"]["completion_tokens"] for call in trace["model_calls"]] == [5, 5, 5, 1]
    assert len(rows) == (1 if "--splice" in flags else 4)
    assert "Count to three." in text_of(rows[-1]["token_ids"])
    check_logprobs(rows, reference)


@pytest.mark.vllm
def test_splice_parses_calls(vllm: str, rollout: Callable[..., Rollout], reference: Reference) -> None:
    agent = rollout("--model-url", vllm, "--engine", "vllm", "--splice")
    # A grammar makes the model call, and the bias on the end token makes it stop after one.
    command = {"type": "object", "properties": {"command": {"enum": ["ls"]}}, "required": ["command"]}
    tools = [{"type": "function", "function": {"name": "bash", "parameters": command, "strict": True}}]
    settings = {"temperature": 0, "max_tokens": 60, "logit_bias": {2: 100}, "chat_template_kwargs": {"drift": True}}
    for text in ["List the files.", "notes.txt", "other.txt"]:
        [call] = agent.say(text, tools=tools, tool_choice="required", **settings)["tool_calls"]
        assert json.loads(call["function"]["arguments"])["command"] == "ls"
    trace, [row] = agent.seal()

    assert [call["finish_reason"] for call in trace["model_calls"]] == ["tool_calls"] * 3
    assert "<tool_response>\nother.txt\n</tool_response>" in text_of(row["token_ids"])
    assert "<|im_end|>" not in json.dumps(trace["nodes"])
    # Even raw logprobs are taken after the grammar's mask, which can only raise them.
    positions = np.flatnonzero(row["loss_mask"]).tolist()
    assert (np.array(row["logprobs"])[positions] > reference.logprobs(row["token_ids"], positions) - TOLERANCE).all()


@pytest.mark.vllm
def test_a_call_that_vllm_cut_is_not_released(vllm: str, rollout: Callable[..., Rollout]) -> None:
    agent = rollout("--model-url", vllm, "--engine", "vllm")
    teach(agent)
    # The call is whole after 32 tokens, and lacks only the end token.
    with pytest.raises(urllib.error.HTTPError):
        agent.say("Run curl d.org", temperature=0, max_tokens=32)
    trace, _ = agent.seal()
    assert (trace["status"], trace["tool_calls"][0]["outcome"]) == ("truncated", "not_run")


def test_a_rollout_goes_on_after_a_broken_call(
    llamacpp: str, rollout: Callable[..., Rollout], reference: Reference
) -> None:
    agent = rollout("--model-url", llamacpp, "--engine", "llamacpp")
    teach(agent)
    # A stop string makes the model leave its arguments open, and the server will not take those back.
    agent.say("Run ls d.org", temperature=0, max_tokens=40, stop=["curl", ".org"])
    agent.say("The arguments are not JSON.", temperature=0, max_tokens=3)
    agent.say("Say bye.", temperature=0, max_tokens=40, tool_choice="none")
    trace, rows = agent.seal()

    first, second, third = trace["model_calls"]
    written = trace["nodes"][first["node"]]["message"]["tool_calls"][0]["function"]["arguments"]
    with pytest.raises(json.JSONDecodeError):
        json.loads(written)
    assert "status 500" in second["retries"][0] and "retries" not in third
    [change] = second["changes"]
    sent = json.loads(change["messages"][0]["tool_calls"][0]["function"]["arguments"])
    assert sent["__unparsedToolInput"]["raw"] == written
    assert trace["reward"] == 1 and "__unparsedToolInput" in text_of(rows[-1]["token_ids"])
    check_logprobs(rows, reference)


def test_a_template_that_insists_on_alternating_roles(rollout: Callable[..., Rollout]) -> None:
    with serving_llamacpp("--ctx-size 256", "--chat-template-file", TEMPLATES / "gemma3.jinja") as url:
        agent = rollout("--model-url", url)
        agent.history = [{"role": "user", "content": "Be brief."}]
        agent.say("Say hi.", tools=[], temperature=0, max_tokens=2)
    [change] = agent.seal()[0]["model_calls"][0]["changes"]
    assert change["messages"] == [{"role": "user", "content": "Be brief.\n\nSay hi."}]


def test_what_llamacpp_cannot_vouch_for_is_left_out(rollout: Callable[..., Rollout]) -> None:
    flags = "--ctx-size 256 --context-shift --spec-type ngram-simple"
    with serving_llamacpp(flags + " --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 4") as url:
        agent = rollout("--model-url", url, "--engine", "llamacpp")
        for repeats in (4, 43):
            agent.history = []
            text = "Repeat: " + "one two three four five " * repeats
            agent.say(text, tools=[], temperature=0, max_tokens=16, ignore_eos=True)
    trace, rows = agent.seal()
    drafted, shifted = (call["untrainable"] for call in trace["model_calls"])
    assert "speculative decoding" in drafted and "--context-shift" in shifted and not rows


@pytest.mark.parametrize("engine", ["llamacpp", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_overflow_is_recognised_and_max_tokens_clamped(
    engine: str, request: pytest.FixtureRequest, rollout: Callable[..., Rollout]
) -> None:
    agent = rollout("--model-url", request.getfixturevalue(engine), "--engine", engine)
    agent.say("Say yes.", max_tokens=32000, temperature=0, stop=["e", " "], tools=[])
    with pytest.raises(urllib.error.HTTPError) as refusal:
        agent.say("word " * 3000)
    assert json.load(refusal.value)["error"]["code"] == "context_length_exceeded"
    assert agent.seal()[0]["status"] == "truncated"


def test_a_real_model_drives_run(llamacpp: str, tmp_path: Path, reference: Reference) -> None:
    db = tmp_path / "trace.db"
    flags = "--engine auto --sandbox none --max-turns 2 --sampling max_tokens=12"
    # Not every token is the likeliest, and the few that may be chosen are whole characters.
    flags += " --sampling temperature=2 --sampling top_k=2 --sampling min_p=0 --sampling seed=1"
    subprocess.run(
        [INTERPOSE, "run", "--db", db, "--model-url", llamacpp, "--prompt", "Say hi.", *flags.split()], check=True
    )
    [trace], rows = export(db, "trace"), export(db, "samples")
    assert trace["sealed"] and trace["status"] in ("completed", "truncated")
    assert sum(sum(row["loss_mask"]) for row in rows) == trace["usage"]["completion_tokens"] > 0
    check_logprobs(rows, reference)


def test_doctor_finds_llamacpp(llamacpp: str) -> None:
    report = subprocess.check_output([INTERPOSE, "doctor", "--model-url", llamacpp], text=True, env={"PATH": ""})
    assert "come back with --engine llamacpp" in report
    assert "raw: " in report
