"""What the server has recorded, as plain data. Fields are named as in the JSON; a message is a dict in chat form.

Records gain fields, so make one by keyword.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

__all__ = [
    "Credit",
    "Episode",
    "ModelCall",
    "ModelState",
    "Node",
    "Question",
    "Receipt",
    "Row",
    "Status",
    "Summary",
    "ToolCall",
    "Trace",
    "TurnValue",
]

Status = Literal["open", "completed", "terminated", "truncated", "timeout", "interrupted", "failed"]

_R = TypeVar("_R", bound="_Record")


@dataclass(frozen=True)
class _Record:
    @classmethod
    def from_json(cls: type[_R], data: dict[str, Any]) -> _R:
        """Read a decoded JSON object, such as a line of `interpose export`. Fields of a newer server are left out."""
        values = {}
        for name, spec in cls.__dataclass_fields__.items():
            if data.get(name) is not None:
                item = spec.metadata.get("item")
                values[name] = [item.from_json(each) for each in data[name]] if item else data[name]
        return cls(**values)


@dataclass(frozen=True)
class Summary(_Record):
    """A rollout without its conversation. `reward` is None, never 0, when there is none to give."""

    id: str
    status: Status
    reward: float | None = None
    cause: str = ""
    reason: str = ""
    sealed: bool = False
    task: Any = field(default=None, repr=False)
    task_id: str = ""
    run: str = ""
    group: str = ""
    metadata: Any = field(default=None, repr=False)
    harness: str = ""
    model: str = ""
    model_version: str = ""
    forked_from: dict[str, Any] | None = None
    started: str = field(default="", repr=False)
    ended: str = field(default="", repr=False)
    turns: int = 0
    usage: dict[str, int] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    score_errors: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    interventions: dict[str, int] = field(default_factory=dict)
    fixed_reward: float | None = None
    bystander: bool = False
    tombstone: dict[str, str] | None = None
    """Set on an episode of a resumed run that was pruned. It has its reward, and no rows."""
    resumed_from: str = ""
    agent_rewards: dict[str, float | None] = field(default_factory=dict)
    """The reward of each agent that has scores of its own."""


@dataclass(frozen=True)
class Node(_Record):
    """One message at one place in what the model saw."""

    id: int
    origin: Literal["harness", "model", "interceptor", "environment"]
    message: dict[str, Any]
    parent: int | None = None
    sampled: bool = False
    branch: str = "main"
    original: dict[str, Any] | None = None
    replaces: int | None = None
    copy_of: int | None = None
    hidden: bool = False
    agent: str = ""
    fork: str = ""
    tokens: dict[str, Any] | None = field(default=None, repr=False)
    served: bool = False


@dataclass(frozen=True)
class ToolCall(_Record):
    """What became of one tool call."""

    id: str
    name: str
    outcome: Literal["pending", "executed", "answered", "not_run", "unknown"]
    node: int | None = None
    native_id: str = ""
    arguments: str = ""
    parent_id: str = ""
    executed_arguments: str = ""
    result: dict[str, Any] | None = None
    started: str = ""
    ended: str = ""
    served: bool = False
    # None unless files were tracked, or watched. Each change has a path and a kind.
    changes: list[dict[str, str]] | None = None
    touched: list[str] | None = None


@dataclass(frozen=True)
class ModelCall(_Record):
    """One request to the model. One that failed has no `node`."""

    node: int | None = None
    model: str = ""
    model_version: str = ""
    dialect: str = ""
    tools: list[dict[str, Any]] = field(default_factory=list, repr=False)
    sampling: dict[str, Any] = field(default_factory=dict)
    usage: dict[str, int] = field(default_factory=dict)
    finish_reason: str = ""
    started: str = ""
    ended: str = ""
    error: str = ""
    untrainable: str = ""
    dropped: list[str] = field(default_factory=list)
    discarded: bool = False
    retries: list[str] = field(default_factory=list)
    prompt_changes: list[dict[str, Any]] = field(default_factory=list, repr=False)
    named_model: str = ""


@dataclass(frozen=True)
class Receipt(_Record):
    """One run of one interceptor on one event."""

    interceptor: str
    event: str
    decision: str
    node: int | None = None
    tool_call_id: str = ""
    reason: str = ""
    duration_ms: float = 0
    error: str = ""
    dropped: list[dict[str, Any]] = field(default_factory=list)
    started: str = ""
    approval: dict[str, Any] | None = None
    rewards: dict[str, float] = field(default_factory=dict)
    mask: str = ""
    state: Any = field(default=None, repr=False)
    unsaved: str = ""


@dataclass(frozen=True)
class Question(_Record):
    """A call that waits for a person. `name` is the tool's, and `arguments` the text of those that would run."""

    id: str
    question: str
    rollout_id: str = ""
    task_id: str = ""
    interceptor: str = ""
    tool_call_id: str = ""
    name: str = ""
    arguments: str = ""
    command: str = ""
    expires: str = ""


@dataclass(frozen=True)
class Trace(Summary):
    """Everything recorded of one rollout. `nodes[i].id` is i."""

    nodes: list[Node] = field(default_factory=list, repr=False, metadata={"item": Node})
    tool_calls: list[ToolCall] = field(default_factory=list, repr=False, metadata={"item": ToolCall})
    model_calls: list[ModelCall] = field(default_factory=list, repr=False, metadata={"item": ModelCall})
    receipts: list[Receipt] = field(default_factory=list, repr=False, metadata={"item": Receipt})
    score_notes: dict[str, str] = field(default_factory=dict, repr=False)

    def messages(self, node: int | None = None) -> list[dict[str, Any]]:
        """Return the conversation from its root down to a node: by default, the last of the main branch."""
        if node is None:
            node = next((n.id for n in reversed(self.nodes) if n.branch == "main"), None)
        path = []
        while node is not None:
            path.append(self.nodes[node].message)
            node = self.nodes[node].parent
        return path[::-1]


@dataclass(frozen=True)
class Row(_Record):
    """One token sequence to train on. `token_ids`, `loss_mask` and `logprobs` are equally long."""

    rollout_id: str
    status: Status
    token_ids: list[int] = field(repr=False)
    loss_mask: list[int] = field(repr=False)
    logprobs: list[float] = field(repr=False)
    reward: float | None = None
    group: str = ""
    row: int = 0
    rows: int = 1
    branch: str = "main"
    nodes: list[int] = field(default_factory=list)
    model_versions: list[str] = field(default_factory=list)
    split_reason: str = ""
    routed_experts: dict[str, Any] | None = field(default=None, repr=False)
    advantage: float | None = None
    """Only in a line of `interpose export --advantages`."""
    turn_rewards: list[float] = field(default_factory=list)
    """For each of `nodes`, the sum of the `Reward`s of that turn."""
    agent: str = ""
    model: str = ""
    task_id: str = ""
    run: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    turn_advantages: list[float | None] = field(default_factory=list)
    """Only if asked for: for each of `nodes`, the change in value across that turn, or None if it was not measured."""
    version_spans: list[dict[str, Any]] = field(default_factory=list)
    """Only if a reply has several versions: the `start`, `end` and `version` of each stretch of trained tokens."""
    kept_sets: list[list[int]] = field(default_factory=list, repr=False)
    """Only under top-p or top-k: for each token, the ids that it was sampled from. Under mask 0 there are none."""
    images: list[str] = field(default_factory=list, repr=False)
    """The URL of each picture in the prompt, in order. Most are `data:` URLs."""


@dataclass(frozen=True)
class Episode(Summary):
    """A finished rollout of a run, with its rows. `index` is its task's place among those submitted."""

    index: int = 0
    rows: list[Row] = field(default_factory=list, repr=False)
    trace: Trace | None = field(default=None, repr=False)
    missing_results: int = field(default=0, repr=False)
    """For a replay: how many of the recorded tool results it never gave."""


@dataclass(frozen=True)
class TurnValue(_Record):
    """The mean reward of the forks at one turn, with a 95% interval, and its change from the turn before."""

    turn: int
    forks: int = 0
    value: float | None = None
    stderr: float | None = None
    low: float | None = None
    high: float | None = None
    change: float | None = None
    ending: bool = False
    """An interceptor ended the rollout at this turn, so the value is the rollout's own reward."""


@dataclass(frozen=True)
class Credit(_Record):
    """What the forks of a rollout say of its turns. `warnings` say which forks do not count."""

    id: str
    deciding_turn: int | None = None
    values: list[TurnValue] = field(default_factory=list, metadata={"item": TurnValue})
    model_version: str = ""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ModelState(_Record):
    """The version that is stamped on model calls, whether new ones are held, and how many are out or waiting."""

    version: str = ""
    paused: bool = False
    in_flight: int = 0
    waiting: int = 0
