"""tau-bench's retail environment. The judge model plays the customer."""

from interpose import Terminate, reward, tool, user
from tau_bench.envs.retail import MockRetailDomainEnv, tools
from tau_bench.types import Action


def step(task, state, name, arguments):
    """Play all steps so far on a new shop. They are small enough to store for a fork, and its database is not."""
    shop = MockRetailDomainEnv("human", task_index=task["index"])
    answers = (m["content"] for m in state.get("chat", []) if m["role"] == "assistant")
    shop.user.step = lambda _: next(answers)
    state.setdefault("steps", []).append(Action(name=name, kwargs=arguments))
    state["last"] = [shop.step(action) for action in state["steps"]][-1]
    return state["last"]


def serve(name, **schema):
    @tool(name=name, **schema)
    def call(task, rollout, **arguments):
        result = step(task, rollout.state, name, arguments)
        return (result.observation, Terminate("transfer", result.reward)) if result.done else result.observation


for each in tools.ALL_TOOLS:
    serve(**each.get_info()["function"])


@user
def customer(reply, task, rollout):
    chat = rollout.state.setdefault("chat", [{"role": "system", "content": task["customer"]}])
    chat.append({"role": "user", "content": reply})
    chat.append({"role": "assistant", "content": rollout.judge(chat)})
    return None if step(task, rollout.state, "respond", {"content": reply}).done else chat[-1]["content"]


@reward
def tau_bench(rollout):
    return rollout.state["last"].reward if "last" in rollout.state else 0
