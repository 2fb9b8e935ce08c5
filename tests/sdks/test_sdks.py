import json

import anthropic
import openai
import pytest
from agents import Chat, Gemini, Messages, Responses
from google.genai import errors, types
from provider import SIGNATURE

every_sdk = pytest.mark.parametrize("sdk", [Chat, Messages, Responses, Gemini])
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["json", "sse"])


def bash(id, command):
    return id, "bash", json.dumps({"command": command}, separators=(",", ":"), ensure_ascii=False)


def turn(content, *calls, **more):
    if calls:
        more["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": args}} for id, name, args in calls
        ]
    return {"role": "assistant", "content": content, **more}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


FETCH = bash("a", "curl example.com")
LOOK = [bash("functions.bash:0", "echo 世界"), bash("c", "curl example.org"), bash("d", "env")]
GRAPH = [
    ("harness", {"role": "system", "content": "Be brief."}),
    ("harness", {"role": "user", "content": "Fix it."}),
    ("model", turn(None, FETCH)),
    ("interceptor", result("a", "no network")),
    ("model", turn("Looking.", *LOOK, reasoning_content="Think.")),
    ("harness", result("functions.bash:0", "世界\n")),
    ("interceptor", result("c", "no network")),
    ("interceptor", result("d", "KEY=***")),
    ("model", turn("Done.")),
]


@every_sdk
@streamed_and_not
def test_tool_loop_gives_the_same_graph(provider, server, sdk, stream):
    provider.play({"calls": [FETCH]}, {"text": "Looking.", "thought": "Think.", "calls": LOOK}, {"text": "Done."})
    rollout = server.open()
    agent = sdk(rollout["env"], stream)

    assert agent.step()[:2] == ("Looking.", [("functions.bash:0", "echo 世界"), ("d", "env")])
    agent.report([("d", "KEY=hunter2"), ("functions.bash:0", "世界\n")])
    assert agent.step()[:2] == ("Done.", [])

    sent = json.dumps(provider.requests[-1])
    assert (sent.count("no network"), sent.count("KEY=***"), sent.count("hunter2")) == (2, 1, 0)
    assert (SIGNATURE in sent) == (server.native and sdk is not Chat)
    assert provider.requests[-1]["model"] == "policy"
    nodes = server.seal(rollout)["nodes"]
    for node in nodes:
        node["message"].pop("provider_state", None)
    assert [(n["origin"], n["message"]) for n in nodes] == GRAPH
    assert [n["parent"] for n in nodes] == [None, *range(len(nodes) - 1)]


@every_sdk
@streamed_and_not
def test_reply_cut_at_the_token_limit(provider, server, sdk, stream):
    provider.play({"text": "Half a", "cut": True})
    assert sdk(server.open()["env"], stream).step() == ("Half a", [], sdk.cut)


@every_sdk
def test_ended_rollout_is_not_retried(provider, server, sdk):
    provider.play({"calls": [bash("a", "cat answers.json")]})
    rollout = server.open()
    agent = sdk(rollout["env"], stream=True)
    with pytest.raises(
        (openai.APIStatusError, anthropic.APIStatusError, errors.ClientError), match="read the answer key"
    ):
        agent.step()
    assert agent.requests == 1
    assert server.seal(rollout)["reward"] == -1


@every_sdk
def test_reply_and_error_after_keep_alives(provider, serve, sdk):
    server = serve("--keep-alive=5ms")
    overflow = "The input (5000 tokens) is longer than the model's context length (4096 tokens)."
    provider.play({"text": "Done.", "delay": 0.2}, {"error": overflow, "delay": 0.2})
    agent = sdk(server.open()["env"], stream=True)
    assert agent.step()[0] == "Done."
    with pytest.raises((openai.APIError, anthropic.APIError, errors.APIError), match="4096"):
        agent.step()


@streamed_and_not
def test_custom_and_namespaced_tools(provider, serve, stream):
    provider.play({"calls": [("p", "patch", '{"input":"+ é\\n"}'), ("w", "team__wait", "{}")]}, {"text": "Done."})
    agent = Responses(serve("--model-api=chat").open()["env"], stream)
    team = {"type": "namespace", "name": "team", "description": "", "tools": [{"type": "function", "name": "wait"}]}
    agent.tools = [{"type": "custom", "name": "patch"}, team]

    patch, wait = agent.ask().output
    assert (patch.type, patch.call_id, patch.input) == ("custom_tool_call", "p", "+ é\n")
    assert (wait.type, wait.call_id, wait.namespace, wait.name) == ("function_call", "w", "team", "wait")
    agent.history.append({"type": "custom_tool_call_output", "call_id": "p", "output": "Patched."})
    agent.report([("w", "Waited.")])
    assert agent.step()[0] == "Done."
    assert provider.requests[-1]["messages"][-2:] == [result("p", "Patched."), result("w", "Waited.")]


def test_models_and_token_count(server):
    rollout = server.open()
    for sdk in Chat, Messages:
        assert [model.id for model in sdk(rollout["env"], False).client.models.list()] == ["policy"]
    agent = Messages(rollout["env"], False)
    assert agent.client.messages.count_tokens(model="asked-for", messages=agent.history).input_tokens > 0
    client = Responses(rollout["env"], False).client
    assert client.responses.input_tokens.count(model="asked-for", input="Fix it.").input_tokens > 0
    for each in client, agent.client:
        assert each.models.retrieve("org/policy").id == "org/policy"
    google = Gemini(rollout["env"], False).client
    assert [model.name for model in google.models.list()] == ["models/policy"]
    assert google.models.get(model="org/policy").name == "models/org/policy"
    assert google.models.count_tokens(model="asked-for", contents="Fix it.").total_tokens > 0
    assert server.seal(rollout)["nodes"] == []


def test_other_routes_are_refused_with_the_cure(serve):
    env = serve("--model-api=chat").open()["env"]
    with pytest.raises(openai.NotFoundError, match="send the whole conversation"):
        Responses(env, False).client.responses.retrieve("resp_1")
    with pytest.raises(anthropic.NotFoundError, match="one by one"):
        Messages(env, False).client.messages.batches.list()
    google = Gemini(env, False).client
    with pytest.raises(errors.ClientError, match="a client of its own") as refused:
        google.models.embed_content(model="asked-for", contents="Fix it.")
    assert refused.value.status == "NOT_FOUND"


@streamed_and_not
def test_googles_chat_runs_functions_by_itself(provider, server, stream):
    """It sends results with no IDs, and declares its tools in Google's own form of a schema."""
    ran = []

    def bash_tool(command: str) -> str:
        """Run a command."""
        ran.append(command)
        return "KEY=hunter2" if command == "env" else "a.txt"

    calls = [(id, "bash_tool", json.dumps({"command": c})) for id, c in [("a", "curl x"), ("b", "env"), ("c", "ls")]]
    provider.play({"thought": "Think.", "calls": calls}, {"text": "Done."}, {"text": "Bye."})
    rollout = server.open()
    client = Gemini(rollout["env"], stream).client
    config = {"tools": [bash_tool], "top_k": 40, "thinking_config": {"include_thoughts": True}}
    chat = client.chats.create(model="asked-for", config=config)
    picture = types.Part.from_bytes(data=b"\xff\xfe\xfd\xfb", mime_type="image/png")
    for prompt, want in (["Fix it.", picture], "Done."), ("Thanks.", "Bye."):
        reply = list(chat.send_message_stream(prompt))[-1] if stream else chat.send_message(prompt)
        assert reply.text == want

    assert ran == ["env", "ls"]
    assert (SIGNATURE in json.dumps(provider.requests[-1])) == server.native
    nodes = server.seal(rollout)["nodes"]
    assert [n["parent"] for n in nodes] == [None, *range(len(nodes) - 1)]
    assert nodes[0]["message"]["content"][1]["image_url"]["url"] == "data:image/png;base64,//79+w=="
    assert [n["message"] for n in nodes[2:5]] == [
        result("a", "no network"),
        result("b", "KEY=***"),
        result("c", "a.txt"),
    ]


def shell_output(call_id, stdout, code):
    outcome = {"type": "exit", "exit_code": code}
    return {
        "type": "shell_call_output",
        "call_id": call_id,
        "output": [{"stdout": stdout, "stderr": "", "outcome": outcome}],
    }


@streamed_and_not
def test_shell_and_patch_tools(provider, serve, stream):
    patch = {"type": "create_file", "path": "a.txt", "diff": "+é\n"}
    calls = [
        ("a", "shell", '{"commands": ["ls", "curl x"]}'),
        ("b", "shell", '{"commands": ["env", "false"], "timeout_ms": 5}'),
        ("c", "local_shell", '{"command": ["bash", "-lc", "curl x"]}'),
        ("d", "local_shell", '{"command": ["ls", "-l"]}'),
        ("e", "apply_patch", json.dumps(patch)),
        ("f", "shell", '{"commands": ["curl x",]}'),
        ("g", "apply_patch", '{"path": "a.txt"}'),
    ]
    provider.play({"calls": calls}, {"text": "Done."})
    server = serve("--model-api=chat")
    rollout = server.open()
    agent = Responses(rollout["env"], stream)
    agent.tools = [
        {"type": "shell", "environment": {"type": "local"}},
        {"type": "local_shell"},
        {"type": "apply_patch"},
    ]

    b, d, e, f, g = agent.ask().output
    assert [t["function"]["name"] for t in provider.requests[0]["tools"]] == ["shell", "local_shell", "apply_patch"]
    assert (b.type, b.call_id, b.action.commands, b.action.timeout_ms) == ("shell_call", "b", ["env", "false"], 5)
    assert (d.type, d.action.command) == ("local_shell_call", ["ls", "-l"])
    assert (e.type, e.operation.to_dict()) == ("apply_patch_call", patch)
    assert "curl" not in f.to_json() and "a.txt" not in g.to_json()
    agent.history += [
        shell_output("b", "KEY=hunter2", 1),
        {"type": "local_shell_call_output", "id": d.id, "output": "a.txt"},
        {"type": "apply_patch_call_output", "call_id": "e", "status": "completed"},
        shell_output("f", "", 1),
        {"type": "apply_patch_call_output", "call_id": "g", "status": "failed", "output": "no such file"},
    ]
    assert agent.step()[0] == "Done."

    texts = ["no network", "KEY=***\nExit code 1", "no network", "a.txt", "completed", "Exit code 1", "no such file"]
    assert provider.requests[-1]["messages"][2:] == [turn(None, *calls), *map(result, "abcdefg", texts)]
    nodes = server.seal(rollout)["nodes"]
    assert [n["parent"] for n in nodes] == [None, *range(len(nodes) - 1)]
    assert nodes[-2]["message"]["is_error"]
