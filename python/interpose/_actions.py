"""What a handler may return: one of these, a list of them, or nothing."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Union

if TYPE_CHECKING:
    from ._events import Message


@dataclass(frozen=True)
class Image:
    """An image among the parts of a message, as a data: or http(s): URL. `detail` is its resolution hint."""

    url: str
    detail: str = field(default="", compare=False)

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str = "image/png") -> Image:
        return cls(f"data:{media_type};base64,{base64.b64encode(data).decode()}")


# A mapping is a Chat Completions content part that is neither text nor an image.
Part = Union[str, Image, Mapping[str, Any]]
Content = Union[str, Sequence[Part]]


class Action:
    """The base of all actions."""


@dataclass(frozen=True)
class Terminate(Action):
    """End the rollout with this reward, which no scorer replaces."""

    reason: str = ""
    reward: float = 0


@dataclass(frozen=True)
class Reward(Action):
    """Credit for the turn of this event. It adds to the score `name`, which by default is the handler's name."""

    value: float
    name: str = ""


@dataclass(frozen=True)
class Mask(Action):
    """Keep the turn of this event from being trained on. It stays in the context."""

    reason: str


@dataclass(frozen=True)
class ToolMessage(Action):
    """Answer the call with this id. It does not run, and the model sees exactly `content`."""

    id: str
    content: Content
    is_error: bool = False


@dataclass(frozen=True)
class Ask(Action):
    """Hold the call until a person allows it. Without `--approvals` it is denied, and the model sees `question`."""

    question: str


@dataclass(frozen=True)
class Undo(Action):
    """Put back the files in `result.changes` before anything else runs. The model is not told."""


@dataclass(frozen=True)
class AssistantMessage(Action):
    """Replace the reply, calls and all, with this text."""

    text: str


@dataclass(frozen=True)
class Continue(Action):
    """Send `text` to a model that wants to stop, and sample again. At most 8 in a row take effect."""

    text: str


@dataclass(frozen=True)
class Note(Action):
    """Add a user message that the model sees and the harness does not."""

    text: str


@dataclass(frozen=True, init=False)
class Sampling(Action):
    """Override settings of this one model call, by their Chat Completions names. None removes one."""

    settings: Mapping[str, Any]

    def __init__(self, **settings: Any) -> None:
        object.__setattr__(self, "settings", settings)


@dataclass(frozen=True)
class Replace(Action):
    """Made by `Message.replace` and `Result.replace`."""

    content: Content
    is_error: bool | None = None
    message: Message | None = None


@dataclass(frozen=True)
class Drop(Action):
    """Made by `Message.drop`."""

    reason: str
    message: Message


@dataclass(frozen=True)
class Arguments(Action):
    """Made by `Call.replace`. One of `arguments` and `command` is set."""

    id: str
    arguments: Mapping[str, Any] | None = None
    command: str | None = None
