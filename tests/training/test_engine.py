"""`Engine`, with a real tokenizer, a real chat template and the library's parser."""

import asyncio
import json
import urllib.error
import urllib.request

import pytest
from interpose import AsyncServer, Engine, Generation, Server, ServerError
from interpose._rows import experts
from policy import CALL, TASK, Policy, load_tokenizer, routing

PICTURE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check_solved(policy, episode):
    [row] = episode.rows
    assert episode.reward == 1 and policy.trained_text(row.token_ids, row.loss_mask) == CALL + "Solved."
    assert experts(row).tolist() == routing(row.token_ids).tolist()
    assert [kept[:1] for kept in row.kept_sets] == [[t] * trains for t, trains in zip(row.token_ids, row.loss_mask)]
    assert [span["version"] for span in row.version_spans] == ["3", "4", "3"]
    assert row.version_spans[1]["start"] == row.loss_mask.index(1) + 4


@pytest.mark.parametrize("batched", [False, True])
def test_a_function_becomes_a_model_to_splice_on(batched):
    policy = Policy()

    def generate(prompt):
        return policy(prompt.rollout_id, prompt.token_ids)

    function = (lambda prompts: list(map(generate, prompts))) if batched else generate
    with Engine(function, policy.tokenizer, batched=batched) as engine:  # noqa: SIM117
        with Server.start(model_url=engine.url, engine="auto", splice=True) as server:
            episodes = list(server.run([{"prompt": name, **TASK} for name in "ABC"], traces=True))
    for episode in episodes:
        check_solved(policy, episode)
        assert "".join(episode.trace.nodes[-1].tokens["texts"]) == "Solved.<|im_end|>"


def test_an_async_function_runs_on_its_loop():
    policy = Policy()

    async def main():
        loop = asyncio.get_running_loop()

        async def generate(prompt):
            assert asyncio.get_running_loop() is loop
            return policy(prompt.rollout_id, prompt.token_ids)

        with Engine(generate, policy.tokenizer) as engine:
            async with AsyncServer.start(model_url=engine.url, engine="vllm", splice=True) as server:
                return [episode async for episode in server.run([{"prompt": "A", **TASK}])]

    check_solved(policy, *asyncio.run(main()))


def saying(tokenizer, text):
    ids = tokenizer.encode(text + "<|im_end|>")

    def generate(prompt):
        said = ids[: prompt.max_tokens]
        return Generation(said, [-1] * len(said), "stop" if said == ids else "length")

    return generate


def chat(engine, **request):
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "bash"}}], **request}
    with urllib.request.urlopen(engine.url + "/v1/chat/completions", json.dumps(body).encode()) as reply:
        return json.load(reply)["choices"][0]["message"]


@pytest.mark.parametrize(
    "call",
    ["{", "[]", "7", "null", '{"name": 7, "arguments": {}}', '{"arguments": {}}'],
)
def test_a_broken_call_is_an_answer_and_no_fault(call):
    tokenizer = load_tokenizer()
    with Engine(saying(tokenizer, f"<tool_call>\n{call}\n</tool_call>"), tokenizer) as engine:
        message = chat(engine)
    assert call in message["content"] and "tool_calls" not in message


@pytest.mark.parametrize(
    ("request_", "why"),
    [({"messages": [{"role": "user", "content": PICTURE}]}, "picture"), ({"stop": ["x"]}, "--sampling stop=null")],
)
def test_what_it_cannot_do_is_refused_by_name(request_, why):
    tokenizer = load_tokenizer()
    with Engine(saying(tokenizer, "Hi"), tokenizer) as engine, pytest.raises(urllib.error.HTTPError) as refusal:
        chat(engine, **request_)
    assert refusal.value.status == 400 and why in refusal.value.read().decode()


def test_a_full_context_truncates_the_rollout():
    tokenizer = load_tokenizer()
    with Engine(saying(tokenizer, CALL), tokenizer, context_window=500) as engine:  # noqa: SIM117
        with Server.start(model_url=engine.url, engine="vllm", splice=True) as server:
            [episode] = server.run([{"prompt": "A", **TASK}])
    assert (episode.status, episode.reward) == ("truncated", 1) and len(episode.rows[0].token_ids) <= 500


def test_a_function_without_logprobs_fails_the_start():
    with (
        Engine(lambda _: Generation([1], []), load_tokenizer()) as engine,
        pytest.raises(ServerError, match="0 logprobs"),
    ):
        Server.start(model_url=engine.url, engine="vllm", model_retries=0)
