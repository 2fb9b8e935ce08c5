from interpose import reward


def first_reply(trace, agent):
    return next(node["message"]["content"] for node in trace["nodes"] if node.get("agent") == agent)


@reward
def correct(task, answer):
    return task["answer"] in answer


@reward(agent="critic")
def verdict(task, trace):
    draft_is_right = task["answer"] in first_reply(trace, "solver")
    return ("RIGHT" if draft_is_right else "WRONG") in first_reply(trace, "critic")
