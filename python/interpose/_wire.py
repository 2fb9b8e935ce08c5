"""Turns what a handler returned into the actions of an interpose.event.v1 answer."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from . import _actions as a
from ._events import JSON, Call, Message, Request

_ALWAYS = (a.Reward, a.Mask, a.Terminate)
ALLOWED: dict[str, tuple[type[a.Action], ...]] = {
    "on_request": (a.Replace, a.Drop, a.Note, a.Sampling, *_ALWAYS),
    "on_response": (a.ToolMessage, a.AssistantMessage, a.Continue, *_ALWAYS),
    "on_tool_call": (a.ToolMessage, a.Arguments, a.Ask, *_ALWAYS),
    "on_tool_result": (a.Replace, a.Note, a.Undo, *_ALWAYS),
}
_SPELLED = {a.Replace: ".replace(...)", a.Drop: "message.drop(...)", a.Arguments: "call.replace(...)"}


def dumps(value: object) -> bytes:
    """One line of JSON. A lone surrogate, which UTF-8 cannot hold, becomes its JSON escape."""
    return _encoder.encode(value).encode("utf-8", "backslashreplace") + b"\n"


_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))

# interpose reads no longer line.
MAX_LINE = 128 << 20


def line(value: object) -> bytes:
    """`dumps` for a value whose size is up to a handler."""
    text = dumps(value)
    if len(text) > MAX_LINE:
        raise ValueError(f"{len(text)} bytes are too many to send: the limit is 128 MiB")
    return text


def listed(event: str, returned: object) -> list[Any]:
    """The actions in a return value. Anything that the event does not allow is a TypeError."""
    items = returned if isinstance(returned, (list, tuple, Iterator)) else (returned,)
    found = [item for item in items if item is not None]
    allowed = ALLOWED.get(event, ())
    for item in found:
        if not isinstance(item, allowed):
            choices = "".join(f"{_SPELLED.get(kind, kind.__name__)}, " for kind in allowed)
            raise TypeError(f"returned {reprlib.repr(item)}; {event} may return {choices}{'or ' * bool(choices)}None")
    return found


def content(value: object) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, a.Image):
        value = [value]
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"content must be a str or a list of parts, not {type(value).__name__}; try json.dumps")
    return [_part(part) for part in value]


def _part(part: object) -> JSON:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, a.Image):
        detail = {"detail": part.detail} if part.detail else {}
        return {"type": "image_url", "image_url": {"url": part.url, **detail}}
    if isinstance(part, Mapping) and "type" in part:
        return dict(part)
    raise TypeError(f"a content part must be a str, an Image or a dict with a 'type', not {reprlib.repr(part)}")


def _index(message: Message | None, event: object) -> int:
    if not isinstance(event, Request):
        if message is not None:
            raise TypeError("a message can be replaced only in on_request; use result.replace(...)")
        return 0
    new = event._data["new"]
    if message is not None:
        # Two new messages may be equal, so identity comes first.
        for i, data in enumerate(new):
            if data is message._data:
                return i
        if message._data in new:
            return int(new.index(message._data))
    raise ValueError("only a message of request.new can be replaced or dropped: the model has seen the others")


def number(value: Any, what: str) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
        raise TypeError(f"{what} must be a finite number, not {reprlib.repr(value)}")
    return float(value)


def score(returned: Any) -> JSON:
    """Encode what a reward function returned: a number, or a number and a note."""
    if isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], str):
        end = returned[1][-4096:]  # all that a store keeps, and far below the limit on an answer
        return {"value": number(returned[0], "a reward"), "note": end}
    return {"value": number(returned, "a reward")}


def group_scores(returned: Any) -> JSON:
    """Encode what a group's reward function returned: what `score` takes, for each rollout."""
    if isinstance(returned, (str, Mapping, set)) or not isinstance(returned, Iterable):
        raise TypeError(f"returned {reprlib.repr(returned)}; return a list with a number for each trace")
    scores = [score(each) for each in returned]
    return {"values": [each["value"] for each in scores], "notes": [each.get("note", "") for each in scores]}


def encode(action: a.Action, event: object) -> JSON:
    if isinstance(action, a.Terminate):
        return {"type": "terminate", "reason": str(action.reason), "reward": number(action.reward, "a reward")}
    if isinstance(action, a.Reward):
        return {"type": "reward", "value": number(action.value, "a reward"), "name": str(action.name or "")}
    if isinstance(action, a.Mask):
        if not isinstance(action.reason, str) or not action.reason.strip():
            raise TypeError(f"Mask takes the text of a reason, not {reprlib.repr(action.reason)}")
        return {"type": "mask", "reason": action.reason}
    if isinstance(action, a.ToolMessage):
        if not isinstance(action.id, str):
            raise TypeError("the first argument of ToolMessage is the call's id: use call.id")
        body = content(action.content)
        return {"type": "tool_message", "id": action.id, "content": body, "is_error": bool(action.is_error)}
    if isinstance(action, a.Replace):
        flag = {} if action.is_error is None else {"is_error": bool(action.is_error)}
        return {"type": "replace", "index": _index(action.message, event), "content": content(action.content), **flag}
    if isinstance(action, a.Drop):
        return {"type": "drop", "index": _index(action.message, event), "reason": str(action.reason)}
    if isinstance(action, a.Arguments):
        if not isinstance(event, Call) or event.id != action.id:
            raise ValueError(f"call.replace(...) was made from call {action.id!r}, which is not this event's")
        if action.arguments is None:
            return {"type": "arguments", "command": action.command}
        return {"type": "arguments", "arguments": dict(action.arguments)}
    if isinstance(action, a.Ask):
        if not isinstance(action.question, str) or not action.question.strip():
            raise TypeError(f"Ask takes the text of a question, not {reprlib.repr(action.question)}")
        return {"type": "ask", "question": action.question}
    if isinstance(action, a.Undo):
        return {"type": "undo"}
    if isinstance(action, a.Sampling):
        return {"type": "sampling", "settings": dict(action.settings)}
    for kind, name in ((a.AssistantMessage, "assistant_message"), (a.Continue, "continue"), (a.Note, "note")):
        if isinstance(action, kind):
            text = vars(action)["text"]
            if not isinstance(text, str):
                raise TypeError(f"{kind.__name__} takes a str, not {type(text).__name__}")
            return {"type": name, "text": text}
    raise TypeError(f"{action!r} is not an action")
