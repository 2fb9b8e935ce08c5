"""`Engine`, with a real tokenizer, a real chat template and the library's parser."""

import asyncio
import json
import re
import urllib.error
import urllib.request

import pytest
from interpose import AsyncServer, Engine, Generation, Server, ServerError
from interpose._rows import experts
from policy import CALL, TASK, TOOLS, Policy, load_tokenizer, routing
from tokenizers import decoders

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
    [
        ({"messages": [{"role": "user", "content": PICTURE}]}, "picture"),
        ({"stop": ["x"]}, "--sampling stop=null"),
        ({"logit_bias": {"5": -100}}, "logit_bias"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(request_, why):
    tokenizer = load_tokenizer()
    with Engine(saying(tokenizer, "Hi"), tokenizer) as engine, pytest.raises(urllib.error.HTTPError) as refusal:
        chat(engine, **request_)
    assert refusal.value.status == 400 and why in refusal.value.read().decode()


# For each template, a call and an answer as its models write them. The last token of an answer is the usual end token.
FAMILIES = {
    "llama3_1": ['{"name": "bash", "parameters": {"command": "touch done"}}<|eot_id|>', "Solved.<|eot_id|>"],
    "gptoss": [
        ' to=functions.bash<|channel|>commentary json<|message|>{"command":"touch done"}<|call|>',
        "<|channel|>final<|message|>Solved.<|return|>",
    ],
    "glm4moe": [
        "<tool_call>bash\n<arg_key>command</arg_key>\n<arg_value>touch done</arg_value>\n</tool_call><|observation|>",
        "Solved.<|user|>",
    ],
    "qwen3": [CALL + "<|im_end|>", "Solved.<|im_end|>"],
}


def tokenizer_of(family):
    tokenizer, special = load_tokenizer(), re.findall(r"<\|\w+\|>", "".join(FAMILIES[family]))
    tokenizer.add_special_tokens({"additional_special_tokens": special, "eos_token": special[-1]})
    tokenizer.chat_template = (TOOLS / f"templates/trl/chat_templates/{family}.jinja").read_text()
    return tokenizer


def replying(tokenizer, texts, finish="stop"):
    left = iter(texts)

    def generate(prompt):
        if prompt.max_tokens == 1:
            return Generation([5], [-1], "length")
        ids = tokenizer.encode(next(left))
        return Generation(ids, [-1] * len(ids), finish)

    return generate


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sampling", [{}, {"top_k": 5}], ids=["by the chat route", "from ids"])
def test_the_calls_of_each_family_are_run(family, sampling):
    tokenizer = tokenizer_of(family)
    with Engine(replying(tokenizer, FAMILIES[family]), tokenizer) as engine:  # noqa: SIM117
        with Server.start(model_url=engine.url, engine="vllm") as server:
            [episode] = server.run([{"prompt": "A", **TASK}], sampling=sampling, traces=True)
    assert (episode.reward, episode.trace.messages()[-1]["content"]) == (1, "Solved.")


@pytest.mark.parametrize(("end", "finish"), [("", "stop"), ("<|endoftext|>", "stop"), ("<|im_end|>", "abort")])
def test_a_reply_is_whole_however_it_ended(end, finish):
    tokenizer = load_tokenizer()
    with Engine(replying(tokenizer, ["It is 42" + end], finish), tokenizer) as engine:  # noqa: SIM117
        with Server.start(model_url=engine.url, engine="vllm") as server:
            [episode] = server.run(["A"], harness="chat", sampling={"top_k": 5}, traces=True)
    assert episode.trace.messages()[-1]["content"] == "It is 42"


@pytest.mark.parametrize(("end", "calls"), [("<|endoftext|>", 2), ("!", 3)])
def test_an_abort_at_another_of_the_models_end_tokens_does_not_go_on(end, calls):
    tokenizer, finishes, prompts = load_tokenizer(), iter(["stop", "abort", "stop"]), []
    ids = tokenizer.encode("It is 42" + end, add_special_tokens=False)

    def generate(prompt):
        is_probe = prompt.max_tokens <= 2
        prompts.extend([] if is_probe else [prompt])
        sampled = ids[:1] if is_probe else ids
        return Generation(sampled, [-1.0] * len(sampled), "length" if is_probe else next(finishes))

    with Engine(generate, tokenizer) as engine:  # noqa: SIM117
        with Server.start(model_url=engine.url, engine="vllm", concurrency=1) as server:
            assert [episode.status for episode in server.run(["A", "B"], harness="chat")] == ["completed"] * 2
    assert len(prompts) == calls


def test_an_abort_after_a_step_that_passed_the_end_token_ends_there():
    tokenizer = load_tokenizer()
    reply = tokenizer.encode("It is 42<|im_end|>", add_special_tokens=False)

    def generate(prompt):
        is_probe = prompt.max_tokens <= 2
        sampled = reply[:1] if is_probe else reply + reply[:2]
        details = {"kept_sets": [[t] for t in sampled], "routed_experts": routing(prompt.token_ids + sampled[:-1])}
        return Generation(sampled, [-1.0] * len(sampled), "length" if is_probe else "abort", **details)

    with Engine(generate, tokenizer) as engine:  # noqa: SIM117
        with Server.start(model_url=engine.url, engine="vllm") as server:
            [episode] = server.run(["A"], harness="chat", sampling={"top_k": 5})
    [row] = episode.rows
    assert row.token_ids[row.loss_mask.index(1) :] == reply
    assert row.kept_sets[-len(reply) :] == [[token] for token in reply]


@pytest.mark.parametrize(("finished_before", "warns"), [("Hi<|im_end|>", True), ("<|im_start|>Hi<|im_end|>", False)])
def test_an_abort_at_a_special_token_that_may_be_an_end_warns(recwarn, finished_before, warns):
    tokenizer = load_tokenizer()
    replies = iter([(finished_before, "stop"), ("It is<|im_start|>", "abort")])

    def generate(prompt):
        text, finish = next(replies)
        sampled = tokenizer.encode(text, add_special_tokens=False)
        return Generation(sampled, [-1.0] * len(sampled), finish)

    with Engine(generate, tokenizer) as engine:
        chat(engine), chat(engine)
    assert any("goes on past the special token" in str(warning.message) for warning in recwarn) == warns


def test_a_plain_token_that_decodes_to_nothing_is_no_end_token():
    tokenizer = load_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Metaspace("Ġ")  # which drops a first space, as SentencePiece does
    [space], finishes = tokenizer.encode(" ", add_special_tokens=False), iter(["stop", "abort"])
    assert tokenizer.decode([space]) == ""
    with Engine(lambda _: Generation([space], [-1.0], next(finishes)), tokenizer) as engine:
        body = json.dumps({"token_ids": [1], "sampling_params": {"max_tokens": 9}}).encode()
        for finish in "stop", "abort":
            with urllib.request.urlopen(engine.url + "/inference/v1/generate", body) as reply:
                assert json.load(reply)["choices"][0]["finish_reason"] == finish


def test_a_call_that_is_not_to_run_or_is_not_understood_stays_text():
    tokenizer = load_tokenizer()
    with Engine(saying(tokenizer, CALL), tokenizer) as engine:
        assert chat(engine, tool_choice="none") == {"role": "assistant", "content": CALL}
    tokenizer = tokenizer_of("gptoss")
    other_order = '<|channel|>commentary to=functions.bash json<|message|>{"command":"ls"}<|call|>'
    with Engine(replying(tokenizer, [other_order]), tokenizer) as engine, pytest.warns(match="passes over"):
        assert '"ls"' in chat(engine, tools=[{"function": {"name": "bash", "description": "Run."}}])["content"]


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
