"""tau-bench's own environment and rewards, with a scripted model and customer."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from tau_bench.envs.retail import MockRetailDomainEnv
from tau_bench.types import Action

EXAMPLES = Path(__file__).parents[2] / "examples" / "environments"
TASKS = MockRetailDomainEnv("human", task_index=0).tasks
TRANSFER = Action(name="transfer_to_human_agents", kwargs={"summary": "I give up."})


def say(text):
    return Action(name="respond", kwargs={"content": text})


def answer(text):
    return "###STOP###" if "Goodbye" in text else "It is about my order."


def right(index):
    return [say("How can I help?"), *TASKS[index].actions, say(" ".join([*TASKS[index].outputs, "Goodbye."]))]


# Task 0 is an exchange. Task 2 also wants a number to be said.
EPISODES = {
    "right": (0, right(0), 1),
    "no exchange": (0, [*right(0)[:-2], say("Goodbye.")], 0),
    "transfer": (0, [*right(0)[:2], TRANSFER], 0),
    "transfer when done": (0, [*right(0)[:-1], TRANSFER], 1),
    "number said": (2, right(2), 1),
    "number not said": (2, [*right(2)[:-1], say("Goodbye.")], 0),
}


def alone(index, actions):
    shop = MockRetailDomainEnv("human", task_index=index)
    shop.user.step = answer
    return [shop.step(action) for action in actions][-1].reward


def playing(actions):
    def policy(request):
        if not request.get("tools"):
            return {"content": answer(request["messages"][-1]["content"])}
        turn = sum(m["role"] == "assistant" for m in request["messages"])
        action, thought = actions[turn], {"reasoning_content": "Let me see."}
        if action.name == "respond":
            return {**thought, **action.kwargs}
        function = {"name": action.name, "arguments": json.dumps(action.kwargs)}
        return {**thought, "tool_calls": [{"id": f"call_{turn}", "type": "function", "function": function}]}

    return policy


@pytest.fixture(scope="session")
def tasks():
    return subprocess.check_output([sys.executable, EXAMPLES / "tau_tasks.py"], text=True).splitlines()


def interpose(folder, *args):
    output = subprocess.check_output(["interpose", *args], cwd=folder, text=True)
    return [json.loads(line) for line in output.splitlines()]


def run(folder, engine, task, harness):
    (folder / "tasks.jsonl").write_text(task)
    flags = ["--model-url", engine.url, "--model", "m", "--engine", "sglang", "--splice", "--json"]
    flags += ["--harness", harness]
    return interpose(folder, "run", "tasks.jsonl", "--environment", EXAMPLES / "tau_retail.py", *flags)[0]


@pytest.mark.parametrize("harness", ["chat", "claude"])
@pytest.mark.parametrize("episode", EPISODES)
def test_an_episode_has_tau_benchs_reward_in_one_row(tmp_path, engine, tasks, harness, episode):
    index, actions, expected = EPISODES[episode]
    engine.policy = playing(actions)
    run(tmp_path, engine, tasks[index], harness)

    (row,) = interpose(tmp_path, "export", "--format", "samples")
    assert row["reward"] == alone(index, actions) == expected
    trained = bytes(token for token, mask in zip(row["token_ids"], row["loss_mask"], strict=True) if mask).decode()
    assert trained.count("Let me see.") == len(actions)
    assert "my order" not in trained


def test_a_fork_has_the_shop_as_its_parent_left_it(tmp_path, engine, tasks):
    actions = right(0)
    engine.policy = playing(actions)
    parent = run(tmp_path, engine, tasks[0], "chat")

    def reward_of_leaving_after(turn):
        engine.policy = playing([say("Goodbye.")] * len(actions))
        return interpose(tmp_path, "fork", parent["id"], "--turn", str(turn), "--json")[0]["reward"]

    assert reward_of_leaving_after(len(actions) - 2) == 0
    assert reward_of_leaving_after(len(actions) - 1) == 1
