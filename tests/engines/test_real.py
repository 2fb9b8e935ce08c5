"""A real model on a real engine. Exported logprobs are recomputed from the exported ids."""

from __future__ import annotations

import json
import subprocess
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from agent import INTERPOSE, MODEL, SYNTHETIC, TEMPLATES, Rollout, export, post, sampled_spans
from engines import serving_llamacpp
from reference import Reference
from tokenizers import Tokenizer

# float32 sums in another order differ by far less; another context, by far more.
TOLERANCE = 0.01


DRIFTS = {"tools": [], "temperature": 0, "max_tokens": 80, "chat_template_kwargs": {"drift": True}}
VLLM, SGLANG = (pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("vllm", "sglang"))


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
        pytest.param("sglang", [], marks=pytest.mark.sglang),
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


@pytest.mark.sglang
@pytest.mark.parametrize(("flags", "count"), [(["--splice"], 1), ([], 3)])
def test_sglang_splices(
    flags: list[str], count: int, sglang: str, rollout: Callable[..., Rollout], reference: Reference
) -> None:
    agent = rollout("--model-url", sglang, "--engine", "sglang", *flags)
    for word in ["hi", "yes", "bye"]:
        agent.say(f"Say only: {word}.", **DRIFTS)
    _, rows = agent.seal()
    assert len(rows) == count
    check_logprobs(rows, reference)


@pytest.mark.parametrize("engine", [VLLM, SGLANG])
@pytest.mark.parametrize("flags", [["--splice"], []])
def test_an_aborted_call_goes_on(
    engine: str, flags: list[str], request: pytest.FixtureRequest, rollout: Callable[..., Rollout], reference: Reference
) -> None:
    url = request.getfixturevalue(engine)
    agent = rollout("--model-url", url, "--engine", engine, *flags)
    teach(agent)
    agent.say("Run ls d.org", temperature=0, max_tokens=40)  # The prompt is in the engine's cache from here on.
    agent.say("D", temperature=0, max_tokens=40)
    with ThreadPoolExecutor() as threads:
        said = threads.submit(agent.say, "Run ls e.org", temperature=0, max_tokens=40)
        while not wait([said], timeout=0.7).done:
            abort(engine, url)
    trace, rows = agent.seal()

    [call] = said.result()["tool_calls"]
    last = trace["model_calls"][-1]
    assert "e.org" in json.loads(call["function"]["arguments"])["command"] and last["finish_reason"] == "tool_calls"
    assert any("goes on from its" in retry for retry in last["retries"]), last
    check_logprobs(rows, reference)


def abort(engine: str, url: str) -> None:
    if engine == "sglang":
        post(url + "/abort_request", {"abort_all": True})
    else:
        post(url + "/pause?mode=abort&clear_cache=false", {})
        post(url + "/resume", {})


@pytest.mark.sglang
def test_sglang_gives_kept_sets_and_texts(sglang: str, rollout: Callable[..., Rollout], reference: Reference) -> None:
    agent = rollout("--model-url", sglang, "--engine", "sglang")
    agent.say("Tell a story.", tools=[], temperature=1, top_k=3, top_p=1, max_tokens=6)
    trace, [row] = agent.seal()

    [(start, end)] = sampled_spans(row)
    assert "".join(trace["nodes"][-1]["tokens"]["texts"]) == text_of(row["token_ids"][start:end])
    for at in range(start, end):
        raw = {kept: reference.logprobs([*row["token_ids"][:at], kept], [at])[0] for kept in row["kept_sets"][at]}
        among_kept = raw[row["token_ids"][at]] - np.logaddexp.reduce(list(raw.values()))
        assert len(raw) == 3 and abs(among_kept - row["logprobs"][at]) < TOLERANCE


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
    assert "<|im_end|>" not in json.dumps([node["message"] for node in trace["nodes"]])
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
    [change] = second["prompt_changes"]
    sent = json.loads(change["messages"][0]["tool_calls"][0]["function"]["arguments"])
    assert sent["__unparsedToolInput"]["raw"] == written
    assert trace["reward"] == 1 and "__unparsedToolInput" in text_of(rows[-1]["token_ids"])
    check_logprobs(rows, reference)


def test_a_template_that_insists_on_alternating_roles(rollout: Callable[..., Rollout]) -> None:
    with serving_llamacpp("--ctx-size 256", "--chat-template-file", TEMPLATES / "gemma3.jinja") as url:
        agent = rollout("--model-url", url)
        agent.history = [{"role": "user", "content": "Be brief."}]
        agent.say("Say hi.", tools=[], temperature=0, max_tokens=2)
    [change] = agent.seal()[0]["model_calls"][0]["prompt_changes"]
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


@pytest.mark.parametrize("engine", ["llamacpp", VLLM, SGLANG])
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
