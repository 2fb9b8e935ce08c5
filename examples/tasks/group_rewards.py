"""A small bonus for the shortest answer of a group."""

from interpose import group_reward


@group_reward(weight=0.1)
def shortest(answers: list[str]) -> list[bool]:
    return [len(answer) == min(map(len, answers)) for answer in answers]
